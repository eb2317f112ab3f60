package loader

import (
	"fmt"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// routes says which interfaces, by index, lead off the host's own links.
type routes struct {
	defaults map[int]bool // a default route of the main table
	exits    map[int]bool // a default or gateway route of any table
	count    int          // of all routes
}

func (r *routes) add(route netlink.Route) {
	r.count++
	if route.Type != unix.RTN_UNICAST {
		return
	}
	isDefault := route.Dst == nil
	if !isDefault {
		length, _ := route.Dst.Mask.Size()
		isDefault = length == 0
	}
	hops := route.MultiPath
	if len(hops) == 0 {
		hops = []*netlink.NexthopInfo{{LinkIndex: route.LinkIndex, Gw: route.Gw, Via: route.Via}}
	}
	for _, hop := range hops {
		if hop.LinkIndex == loopbackIndex {
			continue
		}
		if isDefault && route.Table == unix.RT_TABLE_MAIN {
			r.defaults[hop.LinkIndex] = true
		}
		if isDefault || hop.Gw != nil || hop.Via != nil {
			r.exits[hop.LinkIndex] = true
		}
	}
}

func listRoutes() (routes, error) {
	found := routes{defaults: map[int]bool{}, exits: map[int]bool{}}
	everyTable := &netlink.Route{Table: unix.RT_TABLE_UNSPEC}
	for _, family := range []int{netlink.FAMILY_V4, netlink.FAMILY_V6} {
		err := netlink.RouteListFilteredIter(family, everyTable, netlink.RT_FILTER_TABLE, func(route netlink.Route) bool {
			found.add(route)
			return true
		})
		if err != nil {
			return routes{}, fmt.Errorf("list the routes: %w", err)
		}
	}
	return found, nil
}

// routeReader keeps a router with a full, ever-changing table from spending its time on reading it.
type routeReader struct {
	last      routes
	restUntil time.Time
}

// read returns the routes, which may be stale if there are very many.
func (r *routeReader) read() (found routes, stale bool, err error) {
	const (
		many       = 5000
		restFactor = 20
	)
	start := time.Now()
	if start.Before(r.restUntil) {
		return r.last, true, nil
	}
	if found, err = wholeDump(listRoutes); err != nil {
		return routes{}, false, err
	}
	r.last = found
	if found.count > many {
		r.restUntil = time.Now().Add(restFactor * time.Since(start))
	}
	return found, false, nil
}
