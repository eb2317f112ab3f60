package adaptive

import "math"

const (
	pidProportional = 0.5
	pidIntegral     = 0.12
	pidDerivative   = 0.1

	// It aims under the target, or the signal would be over it half of the time.
	pidAim = 0.8
	// One wild reading counts only for so much.
	lowestError = -3

	lowestGain   = 0.2
	slowAfter    = 8   // readings on one side of the aim
	farError     = 0.2 // about a fifth
	unmovedAfter = 20  // readings between the aim and the target
)

// pid works on ratios, of the signal to its aim and of one scale to the next. So it acts alike whatever the unit of the
// signal, and however far the configured rates are above what the server can take.
//
// It has the velocity form: it gives a change of the scale in force, which is its only sum. As that is kept between
// min and 1, nothing can wind up.
type pid struct {
	errors [2]float64 // the last one first
	gain   float64
	run    int // readings on one side of the aim
	near   int // readings in a row between the aim and the target
}

func newPID() *pid { return &pid{gain: 1} }

func (c *pid) next(load, scale float64) float64 {
	e := shortfall(load / c.aim(load))
	c.tune(e)
	last, before := c.errors[0], c.errors[1]
	c.errors = [2]float64{e, last}
	return scale * math.Exp(c.gain*(pidProportional*(e-last)+pidIntegral*e+pidDerivative*(e-2*last+before)))
}

// shortfall is the error for a signal at some multiple of the aim. A queue can take that to a hundred.
func shortfall(multiple float64) float64 {
	if multiple > 1 {
		return max(-math.Log(multiple), lowestError)
	}
	return 1 - multiple
}

// aim settles for the target itself if cuts do not move a signal that is under it.
func (c *pid) aim(load float64) float64 {
	if c.near++; load <= pidAim || load > 1 {
		c.near = 0
	}
	if c.near > unmovedAfter {
		return 1
	}
	return pidAim
}

// tune fits the gain to the server: a queue answers far more sharply than CPU use does. Overshooting lowers it, and
// staying far off restores it.
func (c *pid) tune(e float64) {
	switch c.run++; {
	case e*c.errors[0] < 0:
		c.gain, c.run = max(0.6*c.gain, lowestGain), 0
	case c.run > slowAfter && math.Abs(e) > farError:
		c.gain = min(1.1*c.gain, 1)
	}
}
