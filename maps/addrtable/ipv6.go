package addrtable

import (
	"cmp"
	"math"
	"math/bits"
	"slices"
)

// spanBits is the width of a range's span, and the larger of its two units.
const spanBits = 32

type ranges6 []range6

// scramble must agree with address_scramble.
func scramble(hi uint64) uint64 { return (hi ^ hi>>32) * 0x9e3779b97f4a7c15 }

// add6 appends a run of addresses: its whole /64s to the wide space if they are several, and the rest to the narrow.
func (l *layout) add6(first, last key, class uint16) {
	if first.Hi != last.Hi && first.Lo != 0 {
		l.narrow.add(scramble(first.Hi), first.Lo, math.MaxUint64, class)
		first = key{Hi: first.Hi + 1}
	}
	if first.Hi != last.Hi && last.Lo != math.MaxUint64 {
		l.narrow.add(scramble(last.Hi), 0, last.Lo, class)
		last = key{Hi: last.Hi - 1, Lo: math.MaxUint64}
	}
	if first.Hi == last.Hi {
		l.narrow.add(scramble(first.Hi), first.Lo, last.Lo, class)
	} else {
		l.wide.add(0, first.Hi, last.Hi, class)
	}
}

// add appends a run of keys that share their upper half. It is cut only at a multiple of the larger unit.
func (r *ranges6) add(hi, first, last uint64, class uint16) {
	const within = 1<<spanBits - 1
	if first&within != 0 && last-first > within {
		r.add(hi, first, first|within, class)
		first = first | within + 1
	}
	switch {
	case last-first <= within:
		*r = append(*r, range6{last: key{Hi: hi, Lo: last}, span: uint32(last - first), class: class})
	case last&within == within:
		span := uint32((last - first) >> spanBits)
		*r = append(*r, range6{last: key{Hi: hi, Lo: last}, span: span, unit: spanBits, class: class})
	default:
		r.add(hi, first, last&^within-1, class)
		r.add(hi, last&^within, last, class)
	}
}

func (r ranges6) ends(i int) (first, last key) {
	last = r[i].last
	return key{Hi: last.Hi, Lo: last.Lo - (uint64(r[i].span)+1)<<r[i].unit + 1}, last
}

// sorted orders ranges by their scrambled halves, and keeps the order within each. Those are spread evenly, so dealing
// them into piles by their top bits leaves little to compare.
func (r ranges6) sorted() ranges6 {
	const perPile = 8
	pileBits := bits.Len(uint(len(r) / perPile))
	pile := func(x range6) uint64 { return x.last.Hi >> (64 - pileBits) }

	starts := make([]uint32, 1<<pileBits+1)
	for _, x := range r {
		starts[pile(x)+1]++
	}
	for i := 1; i < len(starts); i++ {
		starts[i] += starts[i-1]
	}
	sorted, next := make(ranges6, len(r)), slices.Clone(starts)
	for _, x := range r {
		sorted[next[pile(x)]] = x
		next[pile(x)]++
	}
	byHalf := func(a, b range6) int { return cmp.Compare(a.last.Hi, b.last.Hi) }
	for i := 1; i < len(starts); i++ {
		slices.SortStableFunc(sorted[starts[i-1]:starts[i]], byHalf)
	}
	return sorted
}
