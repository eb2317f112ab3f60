package main

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/text/language"
	"golang.org/x/text/message"

	"github.com/xdplimit/xdplimit/bench/traffic"
)

const (
	webPort = 80
	// forgedSources is many more than any table here holds.
	forgedSources = 4_000_000
)

// english prints numbers with commas.
var english = message.NewPrinter(language.English)

// A trial is a load, and how many cores play it.
type trial struct {
	traffic.Load
	cores int
}

func (t trial) String() string {
	name := string(t.Kind)
	if t.IPv6 {
		name += " IPv6"
	}
	name += ", " + count(t.Sources, "source")
	if t.Flows > 1 {
		name += " × " + count(t.Flows, "port")
	}
	if t.Port != webPort {
		name += fmt.Sprintf(", to port %d", t.Port)
	}
	if t.Tags > 0 {
		name += ", " + count(t.Tags, "VLAN tag")
	}
	if t.cores > 1 {
		name += ", " + count(t.cores, "core")
	}
	return name
}

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return english.Sprintf("%d %s", n, noun)
}

func (b *bench) load(kind traffic.Kind, sources, flows int) traffic.Load {
	return traffic.Load{Kind: kind, Port: webPort, Sources: sources, Flows: flows, Seed: b.seed}
}

func inIPv6(load traffic.Load) traffic.Load {
	load.IPv6 = true
	return load
}

func (b *bench) tenLoads() []trial {
	return b.chosen(
		trial{b.load(traffic.SYN, 1, 1000), 1},
		trial{b.load(traffic.SYN, 1, 1000), 2},
		trial{b.load(traffic.SYN, 1000, 100), 1},
		trial{b.load(traffic.SYN, 100_000, 10), 1},
		trial{b.load(traffic.SYN, forgedSources, 1), 1},
		trial{b.load(traffic.SYN, forgedSources, 1), 2},
		trial{inIPv6(b.load(traffic.SYN, 100_000, 10)), 1},
		trial{b.load(traffic.UDP, 100_000, 1), 1},
		trial{inIPv6(b.load(traffic.UDP, 100_000, 1)), 1},
		trial{b.load(traffic.ACK, 100_000, 1), 1},
	)
}

// chosen keeps the trials that --load asks for.
func (b *bench) chosen(trials ...trial) []trial {
	return slices.DeleteFunc(trials, func(t trial) bool { return !strings.Contains(t.String(), b.match) })
}

// textbookCost times the textbook limiter once for each trial. It does not read VLAN tags, and would pass a tagged
// load unseen, so it gets the same packets without them.
func (b *bench) textbookCost(t trial) (float64, error) {
	t.Tags = 0
	if _, timed := b.textbookCosts[t]; !timed {
		c, err := b.cost(t.Stream(), t.cores, textbook)
		if err != nil {
			return 0, err
		}
		b.textbookCosts[t] = c.nanoseconds
	}
	return b.textbookCosts[t], nil
}

func besideTextbook(what string, ours cost, theirs float64) row {
	return row{
		what: what, ours: nanoseconds(ours.nanoseconds), peer: nanoseconds(theirs), peerName: "textbook",
		result: times(theirs / ours.nanoseconds), note: ours.reasons.String(),
	}
}

// A contest times xdplimit beside the textbook limiter.
type contest struct {
	trials       []trial
	cost         func(trial) (cost, error)
	each, forged target // for the ratio on one trial
	mean         target
}

func (b *bench) hold(c contest) error {
	var ratios []float64
	for _, t := range c.trials {
		theirs, err := b.textbookCost(t)
		if err != nil {
			return err
		}
		ours, err := c.cost(t)
		if err != nil {
			return fmt.Errorf("%s: %w", t, err)
		}
		r := besideTextbook(t.String(), ours, theirs)
		if r.target = c.each; t.Sources >= forgedSources {
			r.target = c.forged
		}
		b.table.add(r)
		ratios = append(ratios, r.result.value)
	}
	// The mean of a few chosen loads is not the one that the target is for.
	if b.match == "" {
		b.table.add(row{what: "geometric mean", result: times(geometricMean(ratios)), target: c.mean})
	}
	return nil
}

func (b *bench) plainCost(t trial) (cost, error) {
	return b.cost(t.Stream(), t.cores, xdplimit(plainPolicy))
}

func (b *bench) loads() error {
	return b.hold(contest{trials: b.tenLoads(), cost: b.plainCost, each: atLeast(1.2), forged: atLeast(6), mean: atLeast(3)})
}
