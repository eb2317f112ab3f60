package lockout

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// findGateways returns the next hop of every route, in every routing table.
func findGateways() ([]netip.Addr, error) {
	found := make(map[netip.Addr]bool)
	add := func(gateway net.IP, otherFamily netlink.Destination) {
		if via, ok := otherFamily.(*netlink.Via); ok {
			gateway = via.Addr
		}
		if addr, ok := netip.AddrFromSlice(gateway); ok {
			found[addr.Unmap()] = true
		}
	}
	addRoute := func(route netlink.Route) bool {
		add(route.Gw, route.Via)
		for _, hop := range route.MultiPath {
			add(hop.Gw, hop.Via)
		}
		return true
	}
	allTables := &netlink.Route{Table: unix.RT_TABLE_UNSPEC}
	var err error
	for range 3 {
		err = netlink.RouteListFilteredIter(netlink.FAMILY_ALL, allTables, netlink.RT_FILTER_TABLE, addRoute)
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	if err != nil {
		err = fmt.Errorf("list the routes: %w", err)
	}
	return slices.SortedFunc(maps.Keys(found), netip.Addr.Compare), err
}
