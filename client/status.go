package client

import (
	"context"
	"net/http"
	"time"
)

// Status is what the agent is doing. The agent gives it at once, even in the middle of a reload.
type Status struct {
	State   State     `json:"state"`
	Version string    `json:"version"`
	PID     int       `json:"pid"`
	Started time.Time `json:"started"`

	Policy     Policy      `json:"policy"`
	Reloads    Reloads     `json:"reloads"`
	Interfaces []Interface `json:"interfaces"`
	Gaps       uint64      `json:"gaps"` // how often an interface was found unfiltered since Started
	Limits     []Limit     `json:"limits"`
	Lists      []List      `json:"lists"`
	Bans       BanCounts   `json:"bans"`
	Counters   []Counter   `json:"counters"`

	// RepliesUnseen means that replies may leave by an interface that the filter does not watch.
	RepliesUnseen bool `json:"replies_unseen"`
	// Warnings holds what the operator should know: a line each, with the cure.
	Warnings []string `json:"warnings"`
}

// State sums up a Status.
type State string

// The states.
const (
	Enforcing State = "enforcing"
	Observing State = "observing" // counting, and dropping nothing
	Gap       State = "gap"       // an interface that should be filtered is not
)

// Reloads counts the changes of policy since the agent started: by command, signal, feed or revert.
type Reloads struct {
	Succeeded uint64 `json:"succeeded"`
	Failed    uint64 `json:"failed"`
	LastError string `json:"last_error,omitempty"` // empty if the last one succeeded
}

// Interface is one that the policy names.
type Interface struct {
	Name     string `json:"name"`
	Mode     string `json:"mode,omitempty"`     // "native", "generic" or "tc"; "egress" if only replies are watched
	Fallback string `json:"fallback,omitempty"` // why the mode is not native
	Gap      string `json:"gap,omitempty"`      // why it is not filtered; empty if it is
}

// List is a file or a URL of addresses.
type List struct {
	List          string     `json:"list"` // where the policy names it, such as "block"
	Source        string     `json:"source"`
	Entries       int        `json:"entries"`
	IPv4Addresses uint64     `json:"ipv4_addresses"`  // distinct ones, as read
	Updated       *time.Time `json:"updated"`         // nil for a URL that was never fetched
	Error         string     `json:"error,omitempty"` // why the last refresh failed
	Notes         []string   `json:"notes,omitempty"` // what was not understood, or left out
}

// BanCounts is how many bans and timed allowances have not ended.
type BanCounts struct {
	Operator   int `json:"operator"`
	Automatic  int `json:"automatic"`
	Observed   int `json:"observed"`
	Allowances int `json:"allowances"`
}

// Counter is the traffic that got one verdict for one reason. It outlasts reloads and restarts.
type Counter struct {
	Rule    string `json:"rule"`    // "none" if no rule decided
	Verdict string `json:"verdict"` // "pass", "drop", "reject" or "would_drop"
	Reason  string `json:"reason"`
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
}

// Status asks the agent what it is doing.
func (c *Client) Status(ctx context.Context) (Status, error) {
	return call[Status](ctx, c, http.MethodGet, "/v1/status", nil)
}
