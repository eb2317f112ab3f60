package maps

import (
	"sync/atomic"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
)

const generationBit = uint64(bpfobj.CTableLayoutGENERATION)

// readSlot copies a slot that the datapath may be writing. It reports false if the slot has no state of its own.
func readSlot(slot *bpfobj.CSlot) (bpfobj.CSlot, bool) {
	s := bpfobj.CSlot{Tag: atomic.LoadUint64(&slot.Tag), State: atomic.LoadUint64(&slot.State)}
	return s, s.Tag != 0 && (s.Tag^s.State)&generationBit == 0
}

// timed is the state word of all tables but the buckets.
type timed uint64

func (t timed) rank() uint64 { return uint64(t) >> bpfobj.CTimedLayoutTIMED_RANK_SHIFT }

func (t timed) expiry() uint64 {
	const belowRank = 1<<bpfobj.CTimedLayoutTIMED_RANK_SHIFT - 1
	return uint64(t) & belowRank >> bpfobj.CTimedLayoutTIMED_EXPIRY_SHIFT << bpfobj.CTimedLayoutTIMED_UNIT_SHIFT
}

func (t timed) note() uint32 {
	return uint32(t>>bpfobj.CTimedLayoutTIMED_NOTE_SHIFT) & uint32(bpfobj.CTimedLayoutTIMED_NOTE_MAX)
}

// liveState returns a slot's state unless it has expired.
func liveState(slot *bpfobj.CSlot, now moment) (timed, bool) {
	s, ok := readSlot(slot)
	return timed(s.State), ok && now.Coarse < timed(s.State).expiry()
}

// candidates are the slots that a tag may have in a table, in the order that the datapath fills them.
func candidates(tag uint64, slots int) (indexes [2 * ways]int) {
	sets := uint64(slots / ways)
	first, second := int(uint64(uint32(tag>>31))*sets>>32)*ways, int(uint64(uint32(tag>>8))*sets>>32)*ways
	for way := range ways {
		indexes[2*way], indexes[2*way+1] = first+way, second+way
	}
	return indexes
}
