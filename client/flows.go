package client

import (
	"context"
	"iter"
	"net/netip"
)

// Flow is a connection that the filter knows.
type Flow struct {
	Protocol  string         `json:"protocol"`
	Local     netip.AddrPort `json:"local"`
	Remote    netip.AddrPort `json:"remote"`
	Outbound  bool           `json:"outbound"` // this host opened it
	State     string         `json:"state"`
	Age       Duration       `json:"age"`
	ExpiresIn Duration       `json:"expires_in"` // if it stays silent
}

// Flows yields every known connection. An error is the last thing yielded.
func (c *Client) Flows(ctx context.Context) iter.Seq2[Flow, error] {
	return list[Flow](ctx, c, "/v1/flows")
}
