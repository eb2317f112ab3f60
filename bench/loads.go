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

// How many times cheaper than the textbook limiter xdplimit is to be.
var onAnyLoad, onForged = atLeast(1.2), atLeast(6)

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

func beside(what string, ours cost, peer filter, theirs float64) row {
	return row{
		what: what, ours: nanoseconds(ours.nanoseconds), peer: nanoseconds(theirs), peerName: peer.name,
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
		r := beside(t.String(), ours, textbook, theirs)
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
	return b.cost(t.Stream(), t.cores, xdplimit(plain.policy()))
}

func (b *bench) loads() error {
	return b.hold(contest{trials: b.tenLoads(), cost: b.plainCost, each: onAnyLoad, forged: onForged, mean: atLeast(3)})
}

// untuned times loads that no tuning can have fitted: their sources are new on each run.
func (b *bench) untuned() error {
	load := func(kind traffic.Kind, sources, flows int, port uint16, tags int) traffic.Load {
		return traffic.Load{Kind: kind, Sources: sources, Flows: flows, Port: port, Tags: tags, Seed: b.freshSeed}
	}
	b.table.add(row{what: fmt.Sprint("from --fresh-seed ", b.freshSeed)})
	if err := b.mixed(
		load(traffic.SYN, 300, 100, 443, 0), load(traffic.ACK, 5000, 4, 443, 0), load(traffic.UDP, 10_000, 1, 53, 0),
		inIPv6(load(traffic.SYN, 100, 100, 22, 0)), inIPv6(load(traffic.ACK, 2000, 4, 443, 0)),
		inIPv6(load(traffic.UDP, 5000, 1, 443, 0)),
	); err != nil {
		return err
	}
	return b.hold(contest{cost: b.plainCost, each: onAnyLoad, forged: onForged, trials: b.chosen(
		trial{load(traffic.SYN, 37, 5000, 22, 0), 1},
		trial{load(traffic.SYN, 20_000, 7, 8443, 0), 1},
		trial{load(traffic.SYN, 700_000, 2, 25, 0), 1},
		trial{inIPv6(load(traffic.SYN, 5_000_000, 1, 443, 0)), 1},
		trial{load(traffic.UDP, 3000, 300, 53, 0), 1},
		trial{inIPv6(load(traffic.ACK, 30_000, 3, 993, 0)), 1},
		trial{load(traffic.SYN, 5000, 20, 443, 1), 1},
		trial{inIPv6(load(traffic.SYN, 5000, 20, 443, 2)), 1},
	)})
}

func (b *bench) mixed(loads ...traffic.Load) error {
	const what = "SYN, ACK and UDP mixed, in IPv4 and IPv6"
	if !strings.Contains(what, b.match) {
		return nil
	}
	stream := traffic.Mix(b.freshSeed, loads...)
	theirs, err := b.cost(stream, 1, textbook)
	if err != nil {
		return err
	}
	ours, err := b.cost(stream, 1, xdplimit(plain.policy()))
	if err != nil {
		return err
	}
	r := beside(what, ours, textbook, theirs.nanoseconds)
	r.target = onAnyLoad
	b.table.add(r)
	return nil
}
