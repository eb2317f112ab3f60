package main

import (
	"fmt"
	"strings"

	"github.com/xdplimit/xdplimit/bench/traffic"
	"github.com/xdplimit/xdplimit/policy"
)

func (b *bench) rules() error {
	body := plain.body()
	for _, t := range b.chosen(
		trial{b.load(traffic.SYN, 1, 1000), 1},
		trial{b.load(traffic.SYN, 100_000, 10), 1},
		trial{b.load(traffic.SYN, forgedSources, 1), 1},
	) {
		costs, err := b.costs(t.Stream(),
			entrant{xdplimit(manyRules(policy.MaxRules, body)), inRounds}, entrant{xdplimit(manyRules(1, body)), inRounds})
		if err != nil {
			return err
		}
		many, one := costs[0].nanoseconds, costs[1].nanoseconds
		b.table.add(row{
			what: t.String(), ours: nanoseconds(many), peer: nanoseconds(one), peerName: "with 1 rule",
			result: percent(many/one - 1), target: atMost(15), note: costs[0].reasons.String(),
		})
	}
	return nil
}

const ceilingPolicy = `rules:
  - {name: default, match: {protocol: tcp}, limits: [{connections: 5000/s, per: rule}]}
`

func (b *bench) twoCores() error {
	for _, c := range []struct {
		load         traffic.Load
		policy, note string
	}{
		{b.load(traffic.SYN, 1, 1000), plain.policy(), ""},
		{b.load(traffic.SYN, forgedSources, 1), plain.policy(), ""},
		{b.load(traffic.SYN, 100_000, 10), ceilingPolicy, ", one ceiling"},
	} {
		what := trial{c.load, 1}.String() + c.note
		if !strings.Contains(what, b.match) {
			continue
		}
		// Both are sustained, so that the ratio is not one of two methods.
		f := xdplimit(c.policy)
		costs, err := b.costs(c.load.Stream(), entrant{f, sustained(1)}, entrant{f, sustained(2)})
		if err != nil {
			return err
		}
		one, two := costs[0], costs[1]
		b.table.add(row{
			what: what, ours: nanoseconds(two.nanoseconds), peer: nanoseconds(one.nanoseconds), peerName: "on one core",
			result: times(2 * one.nanoseconds / two.nanoseconds), target: atLeast(1.8),
			note: fmt.Sprintf("%s; the bare driver gains %s", two.reasons, times(2*one.driver/two.driver)),
		})
	}
	return nil
}
