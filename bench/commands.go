package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/xdplimit/xdplimit/bench/traffic"
)

// A command is one of xdplimit's that reports.
type command struct {
	args  []string
	lists bool // it prints a line for each entry of a table
}

// An answer is what a command printed, and when.
type answer struct {
	start        time.Time
	first, whole time.Duration
	lines        int
}

func (a *answer) Write(output []byte) (int, error) {
	if a.first == 0 {
		a.first = time.Since(a.start)
	}
	a.lines += bytes.Count(output, []byte("\n"))
	return len(output), nil
}

func (b *bench) commands() error {
	commands := []command{
		{args: []string{"status"}},
		{args: []string{"bans"}, lists: true},
		{args: []string{"flows"}, lists: true},
	}
	small, err := b.answers(commands, defaultCapacity, min(b.rounds, 3))
	if err != nil {
		return err
	}
	large, err := b.answers(commands, 10*defaultCapacity, 1)
	if err != nil {
		return err
	}
	for i, c := range commands {
		name := c.args[0]
		b.table.add(row{what: name + ", first output", ours: milliseconds(small[i].first), target: atMost(200)})
		b.table.add(row{
			what: name + ", first output at ten times the capacity", ours: milliseconds(large[i].first), target: atMost(200),
		})
		if c.lists {
			b.table.add(row{
				what: name + ", whole output at ten times the capacity", ours: milliseconds(large[i].whole),
				peer: milliseconds(small[i].whole), peerName: "at the default",
				result: times(float64(large[i].whole) / float64(small[i].whole)), target: atMost(10),
				note: english.Sprintf("%d and %d lines", large[i].lines, small[i].lines),
			})
		}
	}
	return nil
}

// answers fills an agent's tables of bans, sources and flows, and returns each command's run of median length.
func (b *bench) answers(commands []command, capacity, runs int) (answers []answer, err error) {
	// Under the strict limit, and with a long idle time, nothing leaves the tables.
	policy := fmt.Sprintf("capacity: {sources: %d, flows: %[1]d, bans: %[1]d}\n%s    idle: 1h\n", capacity, strict.policy())
	err = b.withLab(xdplimit(policy), func(l *lab) error {
		if err := errors.Join(l.ban(bystanders{seed: b.seed}, capacity), l.play(b.load(traffic.UDP, capacity, 1))); err != nil {
			return err
		}
		for _, c := range commands {
			var all []answer
			for range runs {
				a, err := l.ask(c)
				if err != nil {
					return err
				}
				if c.lists && a.lines < capacity*99/100 {
					return fmt.Errorf("%s printed %d lines of a table that should hold %d", c.args[0], a.lines, capacity)
				}
				all = append(all, a)
			}
			slices.SortFunc(all, func(a, b answer) int { return cmp.Compare(a.whole, b.whole) })
			answers = append(answers, all[len(all)/2])
		}
		return nil
	})
	return answers, err
}

func (l *lab) ask(c command) (answer, error) {
	var complaints bytes.Buffer
	a := answer{start: time.Now()}
	cmd := l.site.Command(l.bench.ctx, c.args...)
	cmd.Stdout, cmd.Stderr = &a, &complaints
	if err := l.Server.Run(cmd); err != nil {
		return a, fmt.Errorf("%w: %s", err, bytes.TrimSpace(complaints.Bytes()))
	}
	a.whole = time.Since(a.start)
	return a, nil
}
