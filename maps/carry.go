package maps

import (
	"slices"
	"sync/atomic"

	"github.com/cilium/ebpf"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
)

// carry fills the tables that a changed capacity has made anew from those that they replace.
func (d *Datapath) carry() error {
	if err := d.carryOverrides(); err != nil {
		return err
	}
	return d.carrySlots()
}

// predecessor returns the table that a new one replaces, or nil.
func (d *Datapath) predecessor(name string) *ebpf.Map {
	if !d.isNew(name) {
		return nil
	}
	for pin, table := range d.state.tables {
		if differsInSizeOnly(d.pinNames[name], pin) {
			return table
		}
	}
	return nil
}

// A worth is how much would be lost with a slot, in a few classes. In a smaller table the most worthy get room first.
type worth int

const (
	worthless worth = iota
	someWorth
	mostWorth
)

// carrySlots adds what the new tables lack. It may run while programs use either.
func (d *Datapath) carrySlots() error {
	now, err := d.state.clock.now()
	if err != nil {
		return err
	}
	byRank := func(most uint64) func(bpfobj.CSlot) worth {
		return func(slot bpfobj.CSlot) worth { return timedWorth(timed(slot.State), most, now) }
	}
	if err := d.carryTable(bpfobj.CMapFlows, bpfobj.CMapFlowDetails, byRank(uint64(bpfobj.CFlowRankRANK_PROVEN))); err != nil {
		return err
	}
	for column := range int(bpfobj.CColumnCOLUMNS) {
		weigh := byRank(upperRanks)
		if column < int(bpfobj.CColumnCOLUMN_WINDOWS) {
			weigh = func(slot bpfobj.CSlot) worth { return d.bucketWorth(slot, now) }
		}
		if err := d.carryTable(columnName(column), extraName(column), weigh); err != nil {
			return err
		}
	}
	return nil
}

func timedWorth(state timed, mostFromRank uint64, now moment) worth {
	switch {
	case state.expiry() <= now.Coarse:
		return worthless
	case state.rank() >= mostFromRank:
		return mostWorth
	}
	return someWorth
}

func (d *Datapath) bucketWorth(slot bpfobj.CSlot, now moment) worth {
	switch key, ok := d.keyState(slot, false, now); {
	case !ok:
		return worthless
	case key.refused:
		return mostWorth
	}
	return someWorth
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

func (d *Datapath) carryTable(name, extra string, weigh func(bpfobj.CSlot) worth) error {
	if d.predecessor(name) == nil {
		return nil
	}
	from, err := openSlotTable(d.predecessor(name), d.predecessor(extra))
	if err != nil {
		return err
	}
	defer from.close()
	to, err := openSlotTable(d.maps[name], d.maps[extra])
	if err != nil {
		return err
	}
	defer to.close()

	for _, class := range []worth{mostWorth, someWorth} {
		for i := range from.slots.items {
			if slot, ok := readSlot(&from.slots.items[i]); ok && weigh(slot) == class {
				to.add(slot, from.extraAt(i))
			}
		}
	}
	return nil
}

// add puts a slot into an unused place, unless the table has its tag or no such place. It claims the place as the
// datapath would: first the tag, of another generation than the state, and last the state.
func (t slotTable) add(slot bpfobj.CSlot, extra []byte) {
	places := candidates(slot.Tag, len(t.slots.items))
	tag := slot.Tag | generationBit
	if slices.ContainsFunc(places[:], func(i int) bool { return atomic.LoadUint64(&t.slots.items[i].Tag)|generationBit == tag }) {
		return
	}
	for _, i := range places {
		if place := &t.slots.items[i]; atomic.CompareAndSwapUint64(&place.Tag, 0, tag) {
			copy(t.extraAt(i), extra)
			atomic.CompareAndSwapUint64(&place.State, 0, slot.State|generationBit)
			return
		}
	}
}
