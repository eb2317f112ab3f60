package client

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"time"
)

// DefaultAppSocket is where an agent that was given an --app-group takes that group's reports.
const DefaultAppSocket = "/run/xdplimit-apps/report.sock"

// How long the ban of a reported source lasts.
const (
	DefaultReportTerm = 10 * time.Minute
	MaxReportTerm     = time.Hour
)

// ReportRequest asks for a timed ban of one source.
type ReportRequest struct {
	Address Address  `json:"address"`       // an IPv6 address stands for its /64
	For     Duration `json:"for,omitempty"` // zero is DefaultReportTerm
	Reason  string   `json:"reason,omitempty"`
}

// Report hands an abuser to the agent. It is the only call that the applications' socket takes, and no other socket
// takes it. Success means that the agent will consider the ban; whether it bans the source, it does not tell.
func (c *Client) Report(ctx context.Context, request ReportRequest) error {
	_, err := post[Empty](ctx, c, "/v1/report", request)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("connect to %s: %w: run this program in the agent's --app-group", c.socket, fs.ErrPermission)
	case errors.Is(err, ErrNoAgent):
		return fmt.Errorf("%w at %s: start one with `xdplimit run --app-group GROUP`", ErrNoAgent, c.socket)
	}
	return err
}

// translated holds the addresses that NAT64 gives to IPv4 hosts. One /64 of it can be the whole IPv4 internet.
var translated = netip.MustParsePrefix("64:ff9b::/32")

// SourceOf returns the source that addr belongs to: an IPv4 address, or an IPv6 /64. An address that cannot be
// reported, such as a loopback, link-local or NAT64 one, is a source by itself.
func SourceOf(addr netip.Addr) (source netip.Prefix, reportable bool) {
	addr = addr.Unmap()
	source = netip.PrefixFrom(addr, min(addr.BitLen(), 64)).Masked()
	if !source.Addr().IsGlobalUnicast() || translated.Contains(source.Addr()) {
		return netip.PrefixFrom(addr, addr.BitLen()), false
	}
	return source, true
}
