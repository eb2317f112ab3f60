package adaptive

import "math"

const (
	aimdCut = 0.8

	// A signal lags, so each of the first cuts gets some readings to show its effect, unless the load is severe.
	patientCuts  = 2
	readingsACut = 3
	severeLoad   = 2
	undoneCuts   = 3 // the most that are taken back while still over target

	// From one reading to the next: two factors, and a share of the target.
	falling, plunging = 0.98, 0.9
	rise              = 0.02

	largestStep  = 0.05  // of the configured rates
	smallestStep = 0.005 // of the present ones
	quiet        = 0.25  // a rise below this load is noise
	nearTarget   = 0.9
	restAtTarget = 10 // readings
)

// aimd cuts by a fixed factor and climbs in steps. The steps shrink near the scale that last proved too much, so that
// it spends most of its time just under what the server can take.
type aimd struct {
	lastLoad float64
	cuts     int     // since the load was last under target
	undone   int     // of those
	wait     int     // readings until the next cut
	near     int     // readings in a row just under target
	knee     float64 // a little under the scale that proved too much; zero if that is not known
}

func (c *aimd) next(load, scale float64) float64 {
	defer func() { c.lastLoad = load }()
	if load > 1 {
		return c.cut(load, scale)
	}
	return c.climb(load, scale)
}

func (c *aimd) cut(load, scale float64) float64 {
	c.near = 0
	c.wait--
	switch {
	case c.knee == 0 && load < plunging*c.lastLoad && c.undone < undoneCuts:
		c.undone++
		return c.step(scale) // the cuts went too deep, and the server will run dry once its backlog is gone
	case load < falling*c.lastLoad, c.wait > 0 && load < severeLoad:
		return scale
	}
	if c.cuts++; c.cuts == 1 {
		c.knee = 0.95 * scale
	}
	c.wait = readingsACut
	if c.cuts > patientCuts {
		c.knee, c.wait = 0, 0 // what the server can take is far below where this began
	}
	return scale * aimdCut
}

func (c *aimd) climb(load, scale float64) float64 {
	c.cuts, c.undone, c.wait = 0, 0, 0
	if c.near++; load <= nearTarget {
		c.near = 0
	}
	if load > max(c.lastLoad+rise, quiet) || 0 < c.near && c.near <= restAtTarget {
		return scale
	}
	return c.step(scale)
}

func (c *aimd) step(scale float64) float64 {
	step := max(smallestStep*scale, math.Abs(scale-c.knee)/4)
	return scale + min(step, scale/4, largestStep)
}
