package e2e

import (
	"context"
	"testing"
	"time"
)

// A load does one thing again and again, at an even pace, in the background.
type load struct {
	tb     testing.TB
	cancel context.CancelFunc
	done   chan struct{}
	steps  int
}

// repeat calls step up to a number of times. It catches up after a stall. An error ends it and fails the test.
func repeat(tb testing.TB, what string, times int, every time.Duration, step func(n int) error) *load {
	tb.Helper()
	ctx, cancel := context.WithCancel(tb.Context())
	l := &load{tb: tb, cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(l.done)
		for start := time.Now(); l.steps < times && ctx.Err() == nil; l.steps++ {
			time.Sleep(time.Until(start.Add(time.Duration(l.steps) * every)))
			// A test that has ended early takes its servers with it, which is no further fault.
			if err := step(l.steps); err != nil && tb.Context().Err() == nil {
				tb.Errorf("%s, step %d, at %s: %v", what, l.steps, time.Now().Format(time.StampMilli), err)
				return
			}
		}
	}()
	tb.Cleanup(func() { l.stop() })
	return l
}

// longestLoad bounds a load that nobody stops.
const longestLoad = 20 * time.Minute

// keepUp is repeat for a load that runs until it is stopped.
func keepUp(tb testing.TB, what string, every time.Duration, step func(n int) error) *load {
	tb.Helper()
	return repeat(tb, what, int(longestLoad/every), every, step)
}

// wait returns the number of steps, once the last is done.
func (l *load) wait() int {
	<-l.done
	return l.steps
}

func (l *load) stop() int {
	l.cancel()
	return l.wait()
}

// A timetable records when attempts were made, so that bounds follow from what the sender did, however it stalled.
type timetable struct {
	began, ended []time.Time
}

func (t *timetable) time(attempt func() error) error {
	t.began = append(t.began, time.Now())
	err := attempt()
	t.ended = append(t.ended, time.Now())
	return err
}

// admitted returns the least and the most attempts that a token bucket may admit. Each has one token of slack, for
// the tick of the kernel's clock.
func (t *timetable) admitted(perSecond, burst float64) (least, most int) {
	tokens, filled := burst, t.began[0]
	for i, began := range t.began {
		// The worst case: each attempt sees the bucket at its beginning, and a full one wastes time until its end.
		tokens += perSecond * max(0, began.Sub(filled).Seconds())
		if began.After(filled) {
			filled = began
		}
		if tokens+perSecond*t.ended[i].Sub(filled).Seconds() >= burst {
			tokens, filled = min(tokens, burst), t.ended[i]
		}
		if tokens >= 1 {
			tokens--
			least++
		}
	}
	span := t.ended[len(t.ended)-1].Sub(t.began[0])
	return least - 1, int(burst+perSecond*span.Seconds()) + 1
}
