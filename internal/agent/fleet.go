package agent

import (
	"fmt"
	"net/netip"

	"github.com/xdplimit/xdplimit/client"
	"github.com/xdplimit/xdplimit/internal/bans"
	"github.com/xdplimit/xdplimit/internal/fleet"
	"github.com/xdplimit/xdplimit/maps"
	"github.com/xdplimit/xdplimit/policy"
)

// A membership is the agent's part in the fleet that its policy names. A change of settings replaces it.
type membership struct {
	access   *fleet.Access
	capacity policy.Capacity
	node     *fleet.Node // nil if it could not be made
	fault    error       // why not
	earned   chan struct{}
	left     chan struct{}
}

// readFleetAccess returns nil for a policy without a fleet. A file that cannot be read makes the policy invalid.
func readFleetAccess(p *policy.Policy) (access *fleet.Access, err error) {
	if p.Fleet != nil {
		if access, err = fleet.ReadAccess(*p.Fleet); err != nil {
			return nil, client.Errorf(client.Invalid, "%s", oneLine(err))
		}
	}
	return access, nil
}

// keepFleet joins or leaves a fleet, as the policy says. It never waits for Redis.
func (a *Agent) keepFleet() {
	access, capacity := a.current.fleet, a.current.policy.Capacity
	if m := a.member.Load(); m != nil && m.node != nil && m.access.Equal(access) && m.capacity == capacity {
		return
	}
	a.leaveFleet()
	if access == nil {
		a.member.Store(nil)
		return
	}
	m := &membership{access: access, capacity: capacity, earned: make(chan struct{}, 1), left: make(chan struct{})}
	if a.store == nil {
		m.fault = fmt.Errorf("the state folder %s cannot be written", a.cfg.StateDir)
	} else {
		m.node, m.fault = fleet.Join(fleet.Config{
			Access: access, Store: a.store, Meter: &fleetMeter{agent: a, member: m},
			// Unbans are records too, and outlive the room that their bans took.
			Bans: 2 * capacity.Bans, Sources: capacity.Sources,
			Wall: bans.SystemClock().Wall, Log: a.log,
		})
	}
	a.member.Store(m)
	if m.node != nil {
		go a.followFleet(m)
	}
}

// rejoinFleet follows up on a new policy, which may take other bans from the fleet than the last one did.
func (a *Agent) rejoinFleet() {
	a.keepFleet()
	if node := a.fleetNode(); node != nil {
		node.ReapplyAll()
	}
}

func (a *Agent) leaveFleet() {
	if m := a.member.Load(); m != nil && m.node != nil {
		m.node.Leave()
		close(m.left)
	}
	a.note(concernFleet, nil)
	a.note(concernWithheld, nil)
}

// fleetNode returns nil unless the agent takes part in a fleet.
func (a *Agent) fleetNode() *fleet.Node {
	if m := a.member.Load(); m != nil {
		return m.node
	}
	return nil
}

// asMember is inTurn for work that must not be done once the membership has been replaced.
func (a *Agent) asMember(m *membership, work func() error) error {
	return a.inTurn(func() error {
		if a.member.Load() != m {
			return nil
		}
		return work()
	})
}

// addFleetStatus needs no turn.
func (a *Agent) addFleetStatus(status *client.Status) {
	m := a.member.Load()
	if m == nil {
		return
	}
	s := fleet.Status{Problem: m.fault}
	if m.node != nil {
		s = m.node.Status()
	}
	status.Fleet = &client.Fleet{Name: m.access.Name, Server: m.access.Server(), Outages: s.Outages, Unsent: s.Unsent}
	if s.Refused > 0 {
		status.Warnings = append(status.Warnings, fmt.Sprintf(
			"the fleet has no room for %d bans, which hold on this node alone: raise capacity.bans on every node", s.Refused))
	}
	if s.Problem != nil {
		status.Fleet.Degraded, status.Fleet.Problem = true, oneLine(s.Problem)
	}
}

// fleetMeter gives the fleet the kernel's shared limits, in turns of their own.
type fleetMeter struct {
	agent  *Agent
	member *membership
	policy *policy.Policy // in force when usage was last taken
}

func (f *fleetMeter) TakeUsage() (usage []maps.Usage, limits []maps.LimitState, err error) {
	a := f.agent
	err = a.asMember(f.member, func() (err error) {
		if f.policy = a.current.policy; f.policy.SharesLimits() {
			limits = a.state.Limits()
			usage, err = a.state.TakeUsage()
		}
		return err
	})
	return usage, limits, err
}

func (f *fleetMeter) Charge(charges []maps.Usage) error {
	return f.agent.asMember(f.member, func() error {
		if f.policy != f.agent.current.policy {
			return nil // the limits may have other numbers now
		}
		return f.agent.state.Charge(charges)
	})
}

// forgivingKernel is the ledger's kernel. Whoever gets a clean slate on this node gets one in the fleet's accounts.
type forgivingKernel struct {
	*maps.State
	agent *Agent
}

func (k forgivingKernel) Forget(sources ...netip.Prefix) error {
	if node := k.agent.fleetNode(); node != nil {
		for _, source := range sources {
			node.Forgive(k.UsageKeys(source.Addr()))
		}
	}
	return k.State.Forget(sources...)
}
