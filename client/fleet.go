package client

// Fleet is how a node is doing in its fleet. It holds no password.
type Fleet struct {
	Name   string `json:"name"`
	Server string `json:"server"`
	// Degraded means that the node cannot work with Redis, and so enforces each shared limit in full by itself.
	Degraded bool   `json:"degraded"`
	Problem  string `json:"problem,omitempty"` // why
	Outages  uint64 `json:"outages"`           // the times that it has become degraded
	Unsent   int    `json:"unsent"`            // bans and unbans that Redis is not yet known to hold
}

// Spread is the part of a ban or an unban that goes to every node. No request waits for it to arrive.
type Spread struct {
	Bans    int  `json:"bans"`
	Delayed bool `json:"delayed"` // the node is degraded, and will send it when it can
}
