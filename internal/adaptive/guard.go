package adaptive

import (
	"errors"
	"slices"
	"time"

	"github.com/xdplimit/xdplimit/client"
	"github.com/xdplimit/xdplimit/policy"
)

// Guard returns the operator's guard.
func (g *Governor) Guard() client.Guard { return g.guard }

// SetGuard replaces the operator's guard. The kernel holds it to its end, with or without an agent.
func (g *Governor) SetGuard(guard client.Guard) error {
	g.guard = guard
	var errs []error
	for _, rule := range g.policy.Rules {
		errs = append(errs, g.writeGuard(rule.Name))
	}
	return errors.Join(errs...)
}

// EndGuards ends the operator's guard, and each automatic one until its guard_after has passed anew.
func (g *Governor) EndGuards() error {
	for _, rule := range g.rules {
		if rule.regulator != nil {
			rule.regulator.setGuard(client.GuardOpen)
		}
	}
	return errors.Join(g.Steer(), g.SetGuard(client.Guard{}))
}

// writeGuard gives the kernel the longer of a rule's two guards, so that neither cuts the other short.
func (g *Governor) writeGuard(name string) error {
	var term time.Duration
	rule := find(g.rules, name)
	if rule != nil && rule.stance.guard == client.GuardClosed && g.policy.Mode == policy.Enforce {
		term = Lease // in observe mode it could outlast the change to enforce
	}
	if slices.Contains(g.guard.Rules, name) {
		term = max(term, time.Until(g.guard.Until))
	}
	return g.state.Guard(name, term)
}

// adoptGuard finds the guard that an operator set through an earlier agent. Only that outlasts a lease.
func (g *Governor) adoptGuard(p *policy.Policy) {
	for _, rule := range p.Rules {
		if left := g.state.Guarded(rule.Name); left > Lease {
			g.guard = client.Guard{Until: time.Now().Add(left), Rules: append(g.guard.Rules, rule.Name)}
		}
	}
}
