package adaptive

import (
	"time"

	"github.com/xdplimit/xdplimit/policy"
)

// A ramp takes one limit from a share of its rate to all of it, in a straight line. The zero ramp is over.
type ramp struct {
	from   float64
	start  time.Time
	length time.Duration
}

func (r ramp) at(now time.Time) float64 {
	elapsed := now.Sub(r.start)
	if elapsed >= r.length {
		return 1
	}
	return r.from + (1-r.from)*elapsed.Seconds()/r.length.Seconds()
}

// A rampedLimit is a limit as the policy or the operator has set it, and how far it has warmed up.
type rampedLimit struct {
	policy.Limit
	ramp ramp
}

func (l rampedLimit) limit() policy.Limit { return l.Limit }

// planRamps gives a rule's limits their ramps. Before is empty for a new rule.
func planRamps(rule policy.Rule, limits []policy.Limit, before []rampedLimit, now time.Time) []rampedLimit {
	planned := make([]rampedLimit, len(limits))
	for i, old := range policy.PairLimits(limits, before, rampedLimit.limit, limitsTheSame) {
		next := &planned[i]
		next.Limit = limits[i]
		switch {
		case rule.WarmUp == 0 || !next.HasRate():
		case len(before) == 0:
			next.ramp = ramp{rule.WarmUpFrom(), now, rule.WarmUp}
		case old == nil: // one more limit only tightens the rule
		case old.Rate.PerSecond() == next.Rate.PerSecond():
			next.ramp = old.ramp
		default:
			if reached := old.ramp.at(now) * old.Rate.PerSecond() / next.Rate.PerSecond(); reached < 1 {
				next.ramp = ramp{reached, now, rule.WarmUp}
			}
		}
	}
	return planned
}

// limitsTheSame is looser than the kernel's test, since a server feels a raised rate whatever its prefix or algorithm.
// But a rate that was only observed is none to climb from.
func limitsTheSame(a, b policy.Limit) bool {
	return a.Counts == b.Counts && a.Per == b.Per && a.Observe == b.Observe
}
