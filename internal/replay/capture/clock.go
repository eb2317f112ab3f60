package capture

import "time"

// jitter is how far packets get out of order on their way from several queues into one file.
const jitter = time.Second

// clock turns timestamps into a time that never steps back.
//
// It follows two timelines, because a long step back may be for good, as when a clock is set or files are joined, or
// for a moment, as with one bad stamp or two interfaces whose clocks differ. Neither must stop the time, and the way
// back from the second must not count as time that has passed.
type clock struct {
	maxGap time.Duration
	now    time.Duration
	lines  [2]timeline // the one in use comes first

	first, last time.Time
	stepsBack   uint64
}

type timeline struct {
	stamp time.Time
	at    time.Duration
}

func (c *clock) advance(stamp time.Time) time.Duration {
	if stamp.IsZero() {
		return c.now
	}
	line, other := &c.lines[0], &c.lines[1]
	if line.stamp.IsZero() {
		line.stamp, c.first = stamp, stamp
	}
	c.last = stamp

	gap := stamp.Sub(line.stamp)
	if gap.Abs() > jitter && !other.stamp.IsZero() && stamp.Sub(other.stamp).Abs() < gap.Abs() {
		*line, *other = *other, *line
		gap = stamp.Sub(line.stamp)
	}
	switch {
	case gap < -jitter:
		*line, *other = timeline{stamp, c.now}, *line
		c.stepsBack++
	case gap > 0:
		c.now = max(c.now, line.at+min(gap, c.maxGap))
		*line = timeline{stamp, c.now}
	}
	return c.now
}
