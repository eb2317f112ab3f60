package agent

import (
	"iter"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"github.com/xdplimit/xdplimit/client"
	"github.com/xdplimit/xdplimit/maps"
	"github.com/xdplimit/xdplimit/policy/addrset"
)

// Flows returns the connections of this moment.
func (a *Agent) Flows() (iter.Seq[client.Flow], error) {
	flows, err := command(a, "flows", func() ([]maps.Flow, error) { return slices.Collect(a.state.Flows()), nil })
	return listing(a, flows, describeFlow), err
}

// flowsCutBy returns the connections that bans of these prefixes would cut.
func (a *Agent) flowsCutBy(prefixes []netip.Prefix) []client.Flow {
	ranges := make([]netipx.IPRange, len(prefixes))
	for i, prefix := range prefixes {
		ranges[i] = netipx.RangeOfPrefix(prefix)
	}
	banned, allowed := addrset.FromRanges(ranges), a.current.allowed()
	cut := []client.Flow{}
	for flow := range a.state.Flows() {
		remote := flow.Remote.Addr()
		if !banned.Contains(remote) || allowed.Contains(remote) {
			continue
		}
		if _, spared := a.ledger.AllowanceOf(remote); !spared {
			cut = append(cut, describeFlow(flow))
		}
	}
	return cut
}

func describeFlow(flow maps.Flow) client.Flow {
	return client.Flow{
		Protocol: flow.Protocol.String(), Local: flow.Local, Remote: flow.Remote, Outbound: flow.Outbound,
		State: flow.State, Age: client.Duration(flow.Age), ExpiresIn: client.Duration(flow.ExpiresIn),
	}
}

// listing yields a copy that was taken in turn, so that its reader may be as slow as it likes.
func listing[Item, Described any](a *Agent, items []Item, describe func(Item) Described) iter.Seq[Described] {
	return func(yield func(Described) bool) {
		const large = 10_000
		if len(items) > large {
			defer a.untidy.Store(true)
		}
		for _, item := range items {
			if !yield(describe(item)) {
				return
			}
		}
	}
}
