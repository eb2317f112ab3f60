package client

import (
	"context"
	"time"
)

// AdaptiveRule is a rule that has warm_up or adapt.
type AdaptiveRule struct {
	Rule    string        `json:"rule"`
	State   AdaptiveState `json:"state"`
	Scale   float64       `json:"scale"` // the share of its rates that is in force; the lowest, if they differ
	Guard   GuardPhase    `json:"guard,omitempty"`
	Signals []Signal      `json:"signals"`
	// Adjustments counts the changes of scale, state and guard since the agent started, by reason.
	Adjustments map[string]uint64 `json:"adjustments"`
}

// AdaptiveState says why a rule's rates are what they are.
type AdaptiveState string

// The states of an AdaptiveRule.
const (
	Idle      AdaptiveState = "idle"      // at the configured rates, with no reading to go by
	WarmUp    AdaptiveState = "warm-up"   // on the way to new or raised rates
	Active    AdaptiveState = "active"    // at the configured rates, and under target
	Throttled AdaptiveState = "throttled" // over target, now or a moment ago
	Recovery  AdaptiveState = "recovery"  // under target, and still cut
)

// AdaptiveStates lists every AdaptiveState.
var AdaptiveStates = []AdaptiveState{Idle, WarmUp, Active, Throttled, Recovery}

// GuardPhase is where a rule's automatic guard stands.
type GuardPhase string

// The phases.
const (
	GuardOpen    GuardPhase = ""
	GuardClosed  GuardPhase = "closed"  // the rule takes no new connections
	GuardProbing GuardPhase = "probing" // it takes them at its lowest rates, to see if the server copes
)

// Signal is the latest reading of something that a rule follows.
type Signal struct {
	Kind   string   `json:"kind"` // "prometheus", "cpu", "memory" or "pressure"
	Name   string   `json:"name"` // without credentials
	Value  *float64 `json:"value"`
	Target float64  `json:"target"`
	Error  string   `json:"error,omitempty"` // why there is no value
}

// Guard is the operator's order that rules take no new connections. It is zero while there is none.
type Guard struct {
	Until time.Time `json:"until,omitzero"`
	Rules []string  `json:"rules,omitempty"`
}

// On reports whether there is a guard.
func (g Guard) On() bool { return !g.Until.IsZero() }

// DefaultGuardTerm is how long a guard lasts if the request does not say.
const DefaultGuardTerm = 15 * time.Minute

// GuardRequest starts a guard, or gives the one in force a new end.
type GuardRequest struct {
	For   Duration `json:"for,omitempty"`
	Force bool     `json:"force,omitempty"` // even if the user of an SSH session could not connect again
}

// GuardOn stops new connections on every rule that is not essential.
func (c *Client) GuardOn(ctx context.Context, request GuardRequest) (Guard, error) {
	return post[Guard](ctx, c, "/v1/guard/on", request)
}

// GuardOff ends the operator's guard, and the automatic ones.
func (c *Client) GuardOff(ctx context.Context) (Guard, error) {
	return post[Guard](ctx, c, "/v1/guard/off", Empty{})
}
