package bans

import "time"

// clockSlack is how far the wall clock may move against the running clock before the kernel's ends are derived anew.
const clockSlack = time.Second

// Clock tells the time in two ways. The ledger learns of a suspend or a step from their drifting apart.
type Clock struct {
	Wall    func() time.Time     // bans end by this
	Running func() time.Duration // like the kernel's clock: never stepped, and still during a suspend
}

// wallClock is replaced only in a build with the tag chaos.
var wallClock = time.Now

// SystemClock returns the host's clocks. Replace Wall to step the time in a test.
func SystemClock() Clock {
	start := time.Now()
	return Clock{Wall: wallClock, Running: func() time.Duration { return time.Since(start) }}
}

// instant is one reading of both clocks.
type instant struct {
	wall    time.Time
	running time.Duration
}

func (c Clock) read() instant {
	// Truncate also drops Go's monotonic reading, which would hide a step.
	return instant{wall: c.Wall().Truncate(time.Microsecond).UTC(), running: c.Running()}
}

// origin is the wall time at which the running clock read zero. Only a step or a suspend moves it.
func (i instant) origin() time.Time { return i.wall.Add(-i.running) }
