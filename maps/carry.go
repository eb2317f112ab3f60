package maps

import (
	"fmt"
	"sync/atomic"

	"github.com/cilium/ebpf"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
)

// When a capacity changes, new tables replace old ones that programs go on writing until the swap. So their contents
// are carried over in several passes, each of which brings the copy up to date, the last one after the swap.

// predecessors are the tables that one replaces, by size. There are two only after a crash in mid-swap.
func (d *Datapath) predecessors(name string) map[uint32]*ebpf.Map {
	pin, ok := d.pinNames[name]
	found := map[uint32]*ebpf.Map{}
	for other, table := range d.state.tables {
		if size, same := pin.sizeOfTwin(other); ok && same {
			found[size] = table
		}
	}
	return found
}

// A worth is how much would be lost with a slot, in a few classes. In a smaller table the most worthy get room first.
type worth int

const (
	worthless worth = iota
	someWorth
	mostWorth
)

// slotKind is what a pass needs to know about the state words of a table.
type slotKind struct {
	worth   func(bpfobj.CSlot) worth
	isLater func(a, b uint64) bool
}

func worthOf(live, most bool) worth {
	switch {
	case !live:
		return worthless
	case most:
		return mostWorth
	}
	return someWorth
}

func timedKind(now moment, mostFromRank uint64) slotKind {
	return slotKind{
		worth: func(slot bpfobj.CSlot) worth {
			return worthOf(timed(slot.State).expiry() > now.Coarse, timed(slot.State).rank() >= mostFromRank)
		},
		isLater: func(a, b uint64) bool { return timed(a).expiry() > timed(b).expiry() },
	}
}

func (d *Datapath) bucketKind(now moment) slotKind {
	return slotKind{
		worth: func(slot bpfobj.CSlot) worth {
			key, live := d.keyState(slot, false, now)
			return worthOf(live, key.refused)
		},
		isLater: func(a, b uint64) bool { return int64(a-b) > 0 },
	}
}

// carrySlots is one pass over all tables that have predecessors. Programs may be using either.
func (d *Datapath) carrySlots() error {
	now, err := d.state.clock.now()
	if err != nil {
		return err
	}
	flows := timedKind(now, uint64(bpfobj.CFlowRankRANK_PROVEN))
	byExpiry := flows.isLater
	flows.isLater = func(a, b uint64) bool { return isClosedFlow(timed(a)) || byExpiry(a, b) && !isClosedFlow(timed(b)) }
	if err := d.carryTable(flowsSection, bpfobj.CMapFlowDetails, flows); err != nil {
		return err
	}
	for column := range int(bpfobj.CColumnCOLUMNS) {
		kind := timedKind(now, upperRanks)
		if column < int(bpfobj.CColumnCOLUMN_WINDOWS) {
			kind = d.bucketKind(now)
		}
		if err := d.carryTable(columnName(column), extraName(column), kind); err != nil {
			return err
		}
	}
	return nil
}

func (d *Datapath) carryTable(name, extra string, kind slotKind) error {
	for size, old := range d.predecessors(name) {
		from, err := openSlotTable(old, d.predecessors(extra)[size])
		if err != nil {
			return fmt.Errorf("carry %s over: %w", name, err)
		}
		to, err := openSlotTable(d.maps[name], d.maps[extra])
		if err == nil {
			if d.carried[name] == nil {
				d.carried[name] = make([]uint64, len(to.slots.items))
			}
			carryPass{from, to, kind, d.carried[name]}.run()
			to.close()
		}
		from.close()
		if err != nil {
			return fmt.Errorf("carry %s over: %w", name, err)
		}
	}
	return nil
}

type carryPass struct {
	from, to slotTable
	kind     slotKind
	written  []uint64 // the state that a pass last gave each slot of the new table
}

func (p carryPass) run() {
	for _, class := range []worth{mostWorth, someWorth} {
		for i := range p.from.slots.items {
			if slot, ok := readSlot(&p.from.slots.items[i]); ok && p.kind.worth(slot) == class {
				p.carry(slot, p.from.extraAt(i))
			}
		}
	}
}

// carry updates a slot's copy, unless new programs have got further with it, or gives it any unused place.
func (p carryPass) carry(slot bpfobj.CSlot, extra []byte) {
	places := candidates(slot.Tag, len(p.to.slots.items))
	write := func(i int, over bpfobj.CSlot) {
		copy(p.to.extraAt(i), extra)
		p.written[i] = slot.State&^generationBit | over.Tag&generationBit
		atomic.CompareAndSwapUint64(&p.to.slots.items[i].State, over.State, p.written[i])
	}
	for _, i := range places {
		if held, _ := readSlot(&p.to.slots.items[i]); held.Tag^slot.Tag <= generationBit {
			if held.State == p.written[i] || p.kind.isLater(slot.State, held.State) {
				write(i, held)
			}
			return
		}
	}
	// As in the datapath, the tag comes first, of another generation than the state.
	claimed := bpfobj.CSlot{Tag: slot.Tag | generationBit}
	for _, i := range places {
		if atomic.CompareAndSwapUint64(&p.to.slots.items[i].Tag, 0, claimed.Tag) {
			write(i, claimed)
			return
		}
	}
}

// slotTable is a table's slots with the bytes beside each, if it has any.
type slotTable struct {
	slots view[bpfobj.CSlot]
	extra view[byte]
}

func openSlotTable(slots, extra *ebpf.Map) (t slotTable, err error) {
	if t.slots, err = openView[bpfobj.CSlot](slots); err != nil || extra == nil {
		return t, err
	}
	if t.extra, err = openView[byte](extra); err != nil {
		t.close()
	}
	return t, err
}

func (t slotTable) close() {
	t.slots.close()
	t.extra.close()
}

func (t slotTable) extraAt(index int) []byte {
	size := len(t.extra.items) / len(t.slots.items)
	return t.extra.items[index*size:][:size]
}
