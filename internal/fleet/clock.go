package fleet

import "time"

// clock tells the fleet's time, which is that of the Redis server. Between readings it runs on the node's monotonic
// clock, so the node's wall clock has no say in it.
type clock struct {
	reading time.Time // zero until the server has answered
	taken   time.Time // with a monotonic reading
}

func (c *clock) known() bool { return !c.reading.IsZero() }

func (c *clock) now() time.Time { return c.reading.Add(time.Since(c.taken)) }

// set takes what the server read at some moment between asked and answered. It moves the clock only as far as that
// proves it wrong, so a slow answer does no harm.
func (c *clock) set(server, asked, answered time.Time) {
	earliest, latest := server, server.Add(answered.Sub(asked))
	estimate := c.reading.Add(answered.Sub(c.taken))
	if c.known() && estimate.After(latest) {
		estimate = latest
	}
	if !c.known() || estimate.Before(earliest) {
		estimate = earliest
	}
	c.reading, c.taken = estimate.UTC(), answered
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
