package adaptive

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/xdplimit/xdplimit/policy"
)

// A plant is a simulated server. It takes a second of traffic, as a multiple of its capacity, and returns its signal
// as a multiple of the target, and how much of its capacity it used.
type plant func(traffic float64) (load, used float64)

func noisy(random *rand.Rand, value, deviation float64) float64 {
	return value * (1 + deviation*random.NormFloat64())
}

// queue reports the worst latency in a window of 2 s. A request shows only once it is served, so a backlog adds lag.
func queue(target, longestWait float64) func(*rand.Rand) plant {
	type batch struct{ done, latency, size float64 }
	const work, hiccup, step, window, scrapeLag = 0.05, 0.005, 0.1, 2, 0.25
	return func(random *rand.Rand) plant {
		var now, backlog float64
		var batches []batch
		return func(traffic float64) (load, used float64) {
			for range 10 {
				if backlog <= longestWait {
					size := noisy(random, traffic*step, 0.05)
					backlog += size
					latency := work + max(backlog-step, 0)
					batches = append(batches, batch{now + latency, latency, size})
				}
				now, backlog = now+step, max(backlog-step, 0)
			}
			batches = slices.DeleteFunc(batches, func(b batch) bool { return b.done < now-window-scrapeLag })
			worst := work
			for _, b := range batches {
				if b.done < now-scrapeLag {
					worst = max(worst, b.latency)
				}
				if now-1 <= b.done && b.done < now {
					used += b.size
				}
			}
			return (noisy(random, worst, 0.03) + hiccup*random.ExpFloat64()) / target, used
		}
	}
}

// cpu reaches its target of 80% at capacity, and cannot show more than 100%.
func cpu(random *rand.Rand) plant {
	return func(traffic float64) (load, used float64) {
		return min(noisy(random, 0.1+0.7*traffic, 0.02), 1) / 0.8, min(traffic, 1)
	}
}

// contention has a latency that grows without bound as the traffic nears 110% of capacity, averaged over 2 s.
func contention(random *rand.Rand) plant {
	var last float64
	return func(traffic float64) (load, used float64) {
		before := last
		last = 0.1 / (1 - min(0.9*traffic, 0.99))
		return noisy(random, (last+before)/2, 0.05), min(traffic, 1)
	}
}

// A simulation is a regulator in front of a plant, whose configured rate is a multiple of the plant's capacity.
type simulation struct {
	*regulator
	plant      plant
	configured float64
}

// run offers traffic for some seconds, and returns each second's load, use and limit.
func (s simulation) run(seconds int, offered float64) (loads, used, limits []float64) {
	for range seconds {
		limit := s.scale * s.configured
		load, use := s.plant(min(offered, limit))
		s.observe([]reading{{value: load}}, offered <= limit)
		loads, used, limits = append(loads, load), append(used, use), append(limits, limit)
	}
	return loads, used, limits
}

func mean(values []float64) (sum float64) {
	for _, value := range values {
		sum += value
	}
	return sum / float64(len(values))
}

func shareOver(values []float64, bound float64) float64 {
	over := slices.DeleteFunc(slices.Clone(values), func(value float64) bool { return value <= bound })
	return float64(len(over)) / float64(len(values))
}

func TestSimulatedOverload(t *testing.T) {
	plants := map[string]func(*rand.Rand) plant{
		"short queue": queue(0.2, 1), "long queue": queue(0.5, 2), "endless queue": queue(0.2, 1000),
		"cpu": cpu, "contention": contention,
	}
	for _, controller := range []policy.Controller{policy.AIMD, policy.PID} {
		for name, newPlant := range plants {
			for _, configured := range []float64{1.5, 3, 4} {
				t.Run(fmt.Sprint(controller, "/", name, "/", configured), func(t *testing.T) {
					for seed := range uint64(20) {
						adapt := &policy.Adapt{
							Signals: []policy.Signal{{Target: 1}}, Controller: controller, Every: time.Second, Min: 0.1,
						}
						s := simulation{newRegulator(adapt, 1), newPlant(rand.New(rand.NewPCG(seed, 1))), configured}
						if err := s.checkOverload(); err != nil {
							t.Errorf("seed %d: %v", seed, err)
						}
					}
				})
			}
		}
	}
}

func (s simulation) checkOverload() error {
	if _, _, limits := s.run(60, 0.5); slices.Min(limits) < s.configured {
		return fmt.Errorf("cut to %.2f without an overload", slices.Min(limits))
	}
	loads, used, _ := s.run(30, 3)
	if slices.Min(loads[3:]) > 1 || mean(used) < 0.8 {
		return fmt.Errorf("the first 30 s used %.2f of the capacity, at the loads %.1f", mean(used), loads)
	}
	s.run(90, 3)

	// AIMD has to touch the target now and then to find it, and answers with one cut of a fifth. A swing of
	// two cuts, time after time, would be oscillation.
	loads, used, limits := s.run(600, 3)
	slices.Sort(limits)
	swing := 1 - limits[len(limits)/20]/limits[len(limits)*19/20]
	if swing > 0.3 || shareOver(loads, 1) > 0.2 || slices.Max(loads) > 2 || mean(used) < 0.8 {
		return fmt.Errorf("once settled, the limit swings by %.2f, %.2f of the capacity is used, and the load is "+
			"over target %.2f of the time, by up to %.2f", swing, mean(used), shareOver(loads, 1), slices.Max(loads))
	}
	if s.run(25, 0.5); s.scale < 1 {
		return fmt.Errorf("still at %.2f, 25 s after the overload", s.scale)
	}
	return nil
}
