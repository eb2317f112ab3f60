package main

import "github.com/xdplimit/xdplimit/client"

func describeFleet(p *page, fleet *client.Fleet) {
	switch {
	case fleet == nil:
	case fleet.Degraded:
		p.linef("Fleet: %s, on %s: degraded (%s).", fleet.Name, fleet.Server, fleet.Problem)
		p.linef("This node enforces each shared limit in full, and has %s to send.",
			count(fleet.Unsent, "ban or unban", "bans or unbans"))
	default:
		p.linef("Fleet: %s, on %s: joined.", fleet.Name, fleet.Server)
	}
}

func describeSpread(p *page, spread *client.Spread) {
	switch {
	case spread == nil:
	case spread.Delayed:
		p.linef("The fleet is degraded: %s will reach the other nodes once Redis can be used.",
			count(spread.Bans, "change", "changes"))
	default:
		p.linef("Sending %s to the other nodes.", count(spread.Bans, "change", "changes"))
	}
}
