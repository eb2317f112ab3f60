package loader

import (
	"errors"
	"maps"
	"slices"

	"github.com/vishvananda/netlink"
)

// stack records which interfaces the packets of one link cross before and after it. A tunnel has
// no lowers, because the packets inside it are not those that carry them.
func (all devices) stack(attrs *netlink.LinkAttrs) {
	dev := all[attrs.Index]
	if master := all[attrs.MasterIndex]; master != nil {
		if master.isAggregate() {
			dev.aggregate = master
		}
		switch {
		case master.isAggregate() || master.kind == "vrf" || master.kind == "bridge":
			master.lowers = append(master.lowers, dev)
		case master.kind == "device":
			// A cloud's synthetic NIC takes in all that its virtual function receives.
			dev.lowers = append(dev.lowers, master)
		}
	}
	parentIsHere := attrs.NetNsID < 0
	if parent := all[attrs.ParentIndex]; parent != nil && parentIsHere &&
		slices.Contains([]string{"vlan", "macvlan", "macvtap", "ipvlan", "ipvtap"}, dev.kind) {
		dev.lowers = append(dev.lowers, parent)
	}
}

func (d *device) isAggregate() bool { return d.kind == "bond" || d.kind == "team" }

// bond names the bond that the interface is a member of, if any.
func (d *device) bond() string {
	if d.aggregate == nil || d.aggregate.kind != "bond" {
		return ""
	}
	return d.aggregate.name
}

// filtersBelow reports whether the interface is always filtered on its lowers. An aggregate's members
// can run native XDP in every bonding mode, and a bond with an XDP program of its own would refuse
// some new members. On a VRF or an l3s ipvlan the kernel runs no ingress program.
func (d *device) filtersBelow() bool {
	return d.isAggregate() || d.kind == "vrf" || d.l3s && len(d.lowers) > 0
}

// checkFilterable refuses an entrance whose ingress program would attach, and never run.
func (d *device) checkFilterable() error {
	if d.l3s {
		return errors.New("an ipvlan in mode l3s is filtered on its parent, which is in another network namespace: " +
			"run xdplimit there, or use mode l2 or l3")
	}
	return nil
}

// above reports whether d's packets may have crossed one of others first.
func (d *device) above(others devices) bool {
	return slices.ContainsFunc(d.lowers, func(lower *device) bool {
		return others[lower.index] != nil || lower.above(others)
	})
}

// entrances returns, for each watched interface, those that filter its packets. Every packet of a
// watched interface crosses exactly one entrance: an interface above another that is filtered
// hands its duty down to all of its lowers.
func entrances(watched devices) map[int]devices {
	onDuty := maps.Clone(watched)
	handsDown := func(d *device) bool { return d.filtersBelow() || d.above(onDuty) }
	for count := 0; count != len(onDuty); {
		count = len(onDuty)
		for _, dev := range onDuty.sorted() {
			if handsDown(dev) {
				for _, lower := range dev.lowers {
					onDuty[lower.index] = lower
				}
			}
		}
	}

	var collect func(dev *device, into devices)
	collect = func(dev *device, into devices) {
		if !handsDown(dev) {
			into[dev.index] = dev
			return
		}
		for _, lower := range dev.lowers {
			collect(lower, into)
		}
	}
	result := map[int]devices{}
	for index, dev := range watched {
		result[index] = devices{}
		collect(dev, result[index])
	}
	return result
}

// addExits adds the interfaces without which some replies would be filtered, but their requests not seen.
func addExits(exits, ingress devices) {
	// The kernel sends a VRF's packets straight to its members.
	for _, dev := range exits.sorted() {
		if dev.kind == "vrf" {
			for _, member := range dev.lowers {
				exits[member.index] = member
			}
		}
	}
	// An entrance filters all that it receives, whether or not that is for the interface above it.
	for _, dev := range ingress {
		if !dev.sendsOnlyFor(exits) {
			exits[dev.index] = dev
		}
	}
}

// sendsOnlyFor reports whether all that d sends has crossed one of exits before.
func (d *device) sendsOnlyFor(exits devices) bool {
	return d.aggregate != nil && (exits[d.aggregate.index] != nil || d.aggregate.sendsOnlyFor(exits))
}

// leavesBy reports whether all that d sends crosses one of exits.
func (d *device) leavesBy(exits devices) bool {
	if exits[d.index] != nil {
		return true
	}
	return len(d.lowers) > 0 && !slices.ContainsFunc(d.lowers, func(lower *device) bool { return !lower.leavesBy(exits) })
}
