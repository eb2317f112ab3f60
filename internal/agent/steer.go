package agent

import "github.com/xdplimit/xdplimit/maps"

// steer moves warm-ups and adaptive limits on, and renews their leases.
func (a *Agent) steer() {
	a.note(concernSteering, a.governor.Steer())
	if !a.governor.Guard().On() {
		a.note(concernGuard, nil)
	}
}

// limitsInKernel returns the limits that this agent, or one before it, has put in force.
func (a *Agent) limitsInKernel() []maps.LimitState {
	if a.current == nil && !a.state.Adopted() {
		return nil
	}
	return a.state.Limits()
}

// changeLimits does what may add or raise limits, and has those warm up.
func (a *Agent) changeLimits(change func() error) error {
	before := a.limitsInKernel()
	if err := change(); err != nil {
		return err
	}
	a.note(concernSteering, a.governor.Follow(a.current.policy, before))
	return nil
}
