package addrtable

import (
	"math"
	"math/bits"
	"slices"
	"sort"
)

const (
	// maxDepth is how deep directories nest. It bounds the size of the index and the verifier's work.
	maxDepth = 4
	// maxSearched is the most ranges that may end in a slot before it gets a directory of its own.
	maxSearched = 15
	// minSteps makes most searches equally long, so that the CPU predicts where they end.
	minSteps = 2
)

// indexer builds the directories of one family.
type indexer struct {
	*layout
	last   func(int) key // where a range ends
	bounds bounds
}

// index builds the directories over a family's ranges, and returns what its longest lookup needs.
func (l *layout) index(root, ranges int, last func(int) key) bounds {
	if ranges == 0 {
		return bounds{}
	}
	if l.directories == nil {
		l.directories = make([]directory, roots)
	}
	x := indexer{layout: l, last: last}
	x.fill(root, 0, ranges, 1)
	return x.bounds
}

// fill builds the directory with the given number over the ranges from start up to end.
func (x *indexer) fill(number, start, end int, depth uint32) {
	x.bounds.Depth = max(x.bounds.Depth, depth)
	dir := x.cut(start, end)
	dir.firstSlot = uint32(len(x.slots))
	x.directories[number] = dir
	count := int(dir.innerSlots) + 2
	x.slots = slices.Grow(x.slots, count)[:len(x.slots)+count]

	next := start
	for place := range count {
		from := next
		for next < end && dir.place(x.last(next)) == place {
			next++
		}
		slot := x.slot(from, next, depth) // may move x.slots
		x.slots[int(dir.firstSlot)+place] = slot
	}
}

// slot returns the slot in which the ranges from start up to end have their last addresses. The
// range at end is a candidate too, since it may begin in the slot.
func (x *indexer) slot(start, end int, depth uint32) uint32 {
	if end-start > maxSearched && depth < maxDepth {
		number := len(x.directories)
		x.directories = append(x.directories, directory{})
		x.fill(number, start, end, depth+1)
		return uint32(number)<<stepBits | nested
	}
	steps := uint32(max(bits.Len(uint(end-start)), minSteps))
	x.bounds.Steps = max(x.bounds.Steps, steps)
	return uint32(start)<<stepBits | steps
}

// cut chooses the slots for the ranges from start up to end. It fits them to the bulk of the
// ranges and leaves those far from it to the two outer slots, because a single distant range would
// otherwise squeeze all the others into a few slots.
func (x *indexer) cut(start, end int) directory {
	n := end - start
	low, high := x.last(start+n/8), x.last(end-1-n/8)
	var dir directory
	if low.Hi == high.Hi {
		dir.hi, dir.cutsLo = low.Hi, 1
	}

	margin := (dir.half(high) - dir.half(low)) / 2
	floor := dir.half(low) - min(margin, dir.half(low))
	ceiling := dir.half(high) + min(margin, math.MaxUint64-dir.half(high))
	from := sort.Search(n/8, func(i int) bool { return dir.half(x.last(start+i)) >= floor })
	to := sort.Search(n/8, func(i int) bool { return dir.half(x.last(end-1-i)) <= ceiling })

	dir.base = dir.half(x.last(start + from))
	width := dir.half(x.last(end-1-to)) - dir.base
	for width>>dir.shift > uint64(n+n/2) {
		dir.shift++
	}
	dir.innerSlots = uint32(width>>dir.shift)&^1 + 2 // enough for the width, and even
	return dir
}

// half returns the half of the key that the directory cuts. A key whose upper half is not the
// directory's counts as the nearest key that has it.
func (d *directory) half(k key) uint64 {
	switch {
	case d.cutsLo == 0:
		return k.Hi
	case k.Hi < d.hi:
		return 0
	case k.Hi > d.hi:
		return math.MaxUint64
	}
	return k.Lo
}

// place returns which of the directory's slots a key falls in, as address_place does in C.
func (d *directory) place(k key) int {
	half := d.half(k)
	if half < d.base {
		return 0
	}
	return int(min((half-d.base)>>d.shift, uint64(d.innerSlots))) + 1
}
