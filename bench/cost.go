package main

import (
	"errors"
	"math"
	"slices"
	"time"

	"github.com/xdplimit/xdplimit/bench/traffic"
)

// Rounds that fill the tables and spend the bursts before anything is timed.
const warmUpRounds = 3

// A cost is what an XDP program spends on a packet, on each core.
type cost struct {
	nanoseconds float64 // beyond the driver's own
	driver      float64
	reasons     reasons // of the timed packets
}

// A method plays one round, and returns the nanoseconds that a packet took.
type method func(*lab, *traffic.Driver) (float64, error)

func inRounds(l *lab, driver *traffic.Driver) (nanoseconds float64, err error) {
	err = traffic.OnCore(l.Server, l.bench.cores[0], func() error {
		nanoseconds, err = driver.Run(l.bench.packets)
		return err
	})
	return nanoseconds, err
}

func sustained(cores int) method {
	return func(l *lab, driver *traffic.Driver) (float64, error) {
		windows := traffic.Windows{WarmUp: l.bench.packets / 10, Count: 3, Length: 20 * time.Millisecond}
		return driver.Sustain(l.Server, l.bench.cores[:cores], windows)
	}
}

// An entrant is a filter, and how to time it.
type entrant struct {
	filter filter
	method method
}

// cost times one filter's XDP program.
func (b *bench) cost(stream traffic.Stream, cores int, f filter) (cost, error) {
	e := entrant{f, inRounds}
	if cores > 1 {
		e.method = sustained(cores)
	}
	costs, err := b.costs(stream, e)
	if err != nil {
		return cost{}, err
	}
	return costs[0], nil
}

// costs times several XDP programs on one stream. They and their bare drivers take turns, and each keeps its best
// round, since noise only ever adds time.
func (b *bench) costs(stream traffic.Stream, entrants ...entrant) (costs []cost, err error) {
	var filters []filter
	for _, e := range entrants {
		filters = append(filters, e.filter, noFilter)
	}
	err = b.withLabs(filters, func(labs []*lab) error {
		var timers []*timer
		for i, l := range labs {
			driver, err := l.driver(stream)
			if err != nil {
				return err
			}
			timers = append(timers, &timer{lab: l, driver: driver, method: entrants[i/2].method, best: math.Inf(1)})
		}
		if err := b.takeTurns(timers); err != nil {
			return err
		}
		for pair := range slices.Chunk(timers, 2) {
			program, bare := pair[0], pair[1]
			// The kernel reports whole nanoseconds.
			costs = append(costs, cost{max(program.best-bare.best, 1), bare.best, program.counted})
		}
		return nil
	})
	return costs, err
}

func (b *bench) takeTurns(timers []*timer) error {
	type steps = []func(*timer) error
	for _, step := range slices.Concat(
		slices.Repeat(steps{(*timer).warmUp}, warmUpRounds), steps{(*timer).readCounters},
		slices.Repeat(steps{(*timer).round}, b.rounds), steps{(*timer).readCounters},
	) {
		for _, t := range timers {
			if err := errors.Join(b.ctx.Err(), step(t)); err != nil {
				return err
			}
		}
	}
	return nil
}

// A timer keeps one program's best round.
type timer struct {
	lab     *lab
	driver  *traffic.Driver
	method  method
	best    float64
	counted reasons
}

func (t *timer) warmUp() error {
	_, err := inRounds(t.lab, t.driver)
	return err
}

func (t *timer) round() error {
	nanoseconds, err := t.method(t.lab, t.driver)
	t.best = min(t.best, nanoseconds)
	return err
}

// readCounters, called before and after the timed rounds, leaves what was counted in between.
func (t *timer) readCounters() error {
	now, err := t.lab.reasons()
	t.counted = now.since(t.counted)
	return err
}
