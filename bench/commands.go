package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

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
		{args: []string{"explain", b.load(traffic.SYN, 1, 1).Source(0).String()}},
		{args: []string{"top"}},
		{args: []string{"events", "--for", "100ms"}},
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
	policy := strict.policy() + "    idle: 1h\n" +
		fmt.Sprintf("capacity: {sources: %d, flows: %[1]d, bans: %[1]d}\n", capacity)
	err = b.withLab(xdplimit(policy), func(l *lab) error {
		flows := b.load(traffic.UDP, capacity, 1)
		if err := errors.Join(l.play(flows), l.ban(bystanders{seed: b.seed}, capacity)); err != nil {
			return err
		}
		time.Sleep(time.Second) // an unanswered flow is listed only once it has lasted
		if err := l.play(flows); err != nil {
			return err
		}
		return l.whileRefusing(func() error {
			for _, c := range commands {
				a, err := l.medianAnswer(c, runs)
				if err != nil {
					return err
				}
				if c.lists && a.lines < capacity*99/100 {
					return fmt.Errorf("%s printed %d lines of a table that should hold %d", c.args[0], a.lines, capacity)
				}
				answers = append(answers, a)
			}
			return nil
		})
	})
	return answers, err
}

// whileRefusing calls f while one source sends a SYN each millisecond, so that there is traffic to report.
func (l *lab) whileRefusing(f func() error) error {
	driver, err := l.driver(l.bench.load(traffic.SYN, 1, 1000).Stream())
	if err != nil {
		return err
	}
	var done atomic.Bool
	var flood errgroup.Group
	flood.Go(func() error {
		return l.Server.Do(func() (err error) {
			for ; err == nil && !done.Load(); pause(time.Millisecond) {
				_, _, err = driver.Next()
			}
			return err
		})
	})
	err = f()
	done.Store(true)
	return errors.Join(err, flood.Wait())
}

func (l *lab) medianAnswer(c command, runs int) (answer, error) {
	answers := make([]answer, runs)
	for i := range answers {
		var err error
		if answers[i], err = l.ask(c); err != nil {
			return answer{}, err
		}
	}
	slices.SortFunc(answers, func(a, b answer) int { return cmp.Compare(a.whole, b.whole) })
	return answers[runs/2], nil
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
