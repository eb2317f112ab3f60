package capture

import "hash/maphash"

// FlowMemo keeps a note for each recent flow, in constant memory: a new flow may take an old one's place. The zero
// value is ready.
type FlowMemo[Note any] struct {
	seed  maphash.Seed
	slots []flowSlot[Note]
}

type flowSlot[Note any] struct {
	hash uint64
	note Note
}

const memoSlots = 1 << 18

// Put records a note about the packet's flow.
func (m *FlowMemo[Note]) Put(p *Packet, note Note) {
	if m.slots == nil {
		m.seed, m.slots = maphash.MakeSeed(), make([]flowSlot[Note], memoSlots)
	}
	hash := maphash.Comparable(m.seed, p.flow())
	m.slots[hash%memoSlots] = flowSlot[Note]{hash, note}
}

// Find returns the note about the packet's flow, which the caller may change, or nil.
func (m *FlowMemo[Note]) Find(p *Packet) *Note {
	if m.slots == nil {
		return nil
	}
	hash := maphash.Comparable(m.seed, p.flow())
	if slot := &m.slots[hash%memoSlots]; slot.hash == hash {
		return &slot.note
	}
	return nil
}

// A flow is a five-tuple as the host sees it, the same in both directions.
type flow struct {
	remote, local                   [16]byte
	remotePort, localPort, protocol uint16
}

func (p *Packet) flow() flow {
	if p.Outgoing {
		return flow{p.Destination.As16(), p.Source.As16(), p.DestinationPort, p.SourcePort, uint16(p.Protocol)}
	}
	return flow{p.Source.As16(), p.Destination.As16(), p.SourcePort, p.DestinationPort, uint16(p.Protocol)}
}
