package maps

import (
	"fmt"
	"sync/atomic"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
	"github.com/xdplimit/xdplimit/policy"
)

// With another layout the limits get new pacers. Their clocks go on from the old readings, but may count in other units,
// or at other rates than the old programs still follow. So a bucket is carried over as the tokens that it has.

// inheritPacers fills a new table of pacers, and reports whether there was one to fill it from.
func (d *Datapath) inheritPacers(known map[int]bool) (bool, error) {
	for _, old := range d.predecessors(pacersSection) {
		pacers, err := old.open("pacer")
		if err != nil {
			return false, fmt.Errorf("carry the limits' clocks over: %w", err)
		}
		for id := range known {
			d.pacers.items[id] = readOld[bpfobj.CPacer](pacers, id)
			d.pacers.items[id].Ceiling = fullCeiling // until carryCeilings has converted it
		}
		pacers.close()
		return true, nil
	}
	return false, nil
}

// A rebasing turns the state words of one limit's old buckets into new ones.
type rebasing struct {
	from, to         uint64 // the two clocks' readings at one moment
	fromUnit, toUnit uint64 // as shifts
	size             int64  // in the new units
}

func (r rebasing) apply(state uint64) uint64 {
	const flags = uint64(bpfobj.CBucketLayoutBUCKET_FLAGS)
	tokens := int64(r.from&^flags - state&^flags)
	if tokens < -int64(deepestDebt) || tokens>>r.fromUnit > r.size>>r.toUnit {
		tokens = r.size
	} else {
		tokens = tokens>>r.fromUnit<<r.toUnit + (tokens&(1<<r.fromUnit-1))<<r.toUnit>>r.fromUnit
	}
	return (r.to-uint64(tokens))&^flags | state&flags
}

func (d *Datapath) rebasingFor(limit limitEntry, old predecessor, pacer *bpfobj.CPacer, now moment) rebasing {
	unit := "TOKEN_SHIFT"
	if limit.Configured.Counts == policy.Bytes {
		unit = "BYTE_SHIFT"
	}
	pace := paceAt(activeSchedule(&d.pacers.items[limit.ID]), now)
	return rebasing{
		from: readPace(paceAt(activeSchedule(pacer), now), now), to: readPace(pace, now),
		fromUnit: old.theirs.Constants[unit], toUnit: old.ours.Constants[unit], size: int64(pace.Size),
	}
}

// rebasings are those of each limit that has buckets, by the digest of the old layout and the limit's id.
type rebasings map[string]map[int]rebasing

// carryCeilings is a pass over the old pacers. A ceiling only ever takes over what has been spent beyond its own.
func (d *Datapath) carryCeilings(now moment) (rebasings, error) {
	all := rebasings{}
	for _, old := range d.predecessors(pacersSection) {
		pacers, err := old.open("pacer")
		if err != nil {
			return nil, fmt.Errorf("carry the ceilings over: %w", err)
		}
		all[old.digest] = map[int]rebasing{}
		for _, rule := range d.registry.Rules {
			for _, limit := range rule.Limits {
				if !d.carrying.limits[limit.ID] || limit.Configured.Counts == policy.Concurrent {
					continue
				}
				from, to := readOld[bpfobj.CPacer](pacers, limit.ID), &d.pacers.items[limit.ID]
				if usesWindow(limit.Configured) {
					for i, count := range from.CeilingQuarters.Counts {
						raise(&to.CeilingQuarters.Counts[i], count)
					}
					continue
				}
				rebase := d.rebasingFor(limit, old, &from, now)
				all[old.digest][limit.ID] = rebase
				carryCeiling(&to.Ceiling, from.Ceiling, rebase)
			}
		}
		pacers.close()
	}
	return all, nil
}

func carryCeiling(to *bpfobj.CSlot, from bpfobj.CSlot, rebase rebasing) {
	if _, used := readSlot(&from); !used {
		return
	}
	state := rebase.apply(from.State)
	if held, used := readSlot(to); !used || isLaterBucket(state, held.State) {
		atomic.CompareAndSwapUint64(&to.State, held.State, state)
	}
}

// raise makes a word that programs write too at least the value.
func raise(word *uint64, value uint64) {
	for seen := atomic.LoadUint64(word); seen < value && !atomic.CompareAndSwapUint64(word, seen, value); {
		seen = atomic.LoadUint64(word)
	}
}
