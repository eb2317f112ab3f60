package addrtable

import (
	"math"
	"math/bits"
	"sort"
)

const (
	// maxDepth is how deep directories nest. It bounds the size of the index and the verifier's work.
	maxDepth = 4
	// maxSearched is the most ranges that a search may pass over before the slot gets a directory.
	maxSearched = 15
)

// indexer builds the directories of one space.
type indexer struct {
	*layout
	ends   func(int) (first, last key)
	bounds *bounds
}

// index builds the directories over a space's ranges, and notes what its longest lookup needs.
func (l *layout) index(space, ranges int, ends func(int) (first, last key)) {
	if ranges == 0 {
		return
	}
	if l.directories == nil {
		l.directories = make([]directory, spaces)
	}
	x := indexer{layout: l, ends: ends, bounds: &l.bounds[space]}
	x.fill(space, 0, ranges, 1)
}

func (x *indexer) last(i int) key {
	_, last := x.ends(i)
	return last
}

// fill builds the directory with the given number over the ranges from start up to end.
func (x *indexer) fill(number, start, end int, depth uint32) {
	x.bounds.Depth = max(x.bounds.Depth, depth)
	dir := x.cut(start, end)
	dir.firstSlot = uint32(len(x.slots))
	x.directories[number] = dir
	x.slots = append(x.slots, make([]slot, dir.innerSlots+2)...)

	// Until a slot is aimed, its target is the first range that touches it.
	slots := x.slots[dir.firstSlot:]
	counts := make([]uint32, len(slots))
	for i := start; i < end; i++ {
		first, last := x.ends(i)
		for from, to := dir.part(first), dir.part(last); from <= to; from = from | (parts - 1) + 1 {
			place, upTo := from/parts, min(to, from|(parts-1))
			slots[place].touched |= 2<<(upTo%parts) - 1<<(from%parts)
			slots[place].target = uint32(i) - counts[place]
			counts[place]++
		}
	}
	for place, count := range counts {
		i := int(dir.firstSlot) + place
		target := x.aim(x.slots[i], int(count), depth) // may move x.slots
		x.slots[i].target = target
	}
}

// aim returns the target of a slot that count ranges touch.
func (x *indexer) aim(s slot, count int, depth uint32) uint32 {
	// A lookup skips one range for each earlier run of marks, and has to search only the surplus.
	surplus := count - bits.OnesCount32(s.touched&^(s.touched<<1))
	if surplus > maxSearched && depth < maxDepth {
		number := len(x.directories)
		x.directories = append(x.directories, directory{})
		x.fill(number, int(s.target), int(s.target)+count, depth+1)
		return uint32(number)<<stepBits | nested
	}
	steps := uint32(bits.Len(uint(surplus)))
	x.bounds.Steps = max(x.bounds.Steps, steps)
	return s.target<<stepBits | steps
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
	for width>>dir.shift > uint64(n*3/4+1) {
		dir.shift++
	}
	dir.innerSlots = uint32(width>>dir.shift) + 1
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

// part returns which of the directory's parts a key falls in, as address_part does in C.
func (d *directory) part(k key) uint64 {
	half := d.half(k)
	if half < d.base {
		return 0
	}
	offset := half - d.base
	inner := offset >> d.shift
	if inner >= uint64(d.innerSlots) {
		return uint64(d.innerSlots+1) * parts
	}
	return (inner+1)*parts + offset<<(64-d.shift)>>(64-partBits)
}
