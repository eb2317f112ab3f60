package addrset

import (
	"cmp"
	"slices"

	"go4.org/netipx"
)

// Builder collects ranges in any order. The zero value is ready for use.
type Builder struct {
	v4 pile[Range4]
	v6 pile[Range6]
}

// Add puts r in the set being built. An invalid range adds nothing.
func (b *Builder) Add(r netipx.IPRange) {
	if !r.IsValid() {
		return
	}
	if first, last := r.From().Unmap(), r.To().Unmap(); first.Is4() && last.Is4() {
		b.v4.add(Range4{number4(first), number4(last)})
	} else {
		b.v6.add(Range6{number6(r.From()), number6(r.To())})
	}
}

// Set returns all that was added, and empties the builder.
func (b *Builder) Set() *Set {
	v4, v6 := b.v4.take(), b.v6.take()
	sort4(v4)
	sort6(v6, 0)
	return &Set{V4: coalesce4(v4), V6: coalesce6(v6)}
}

// pile grows by chunks. Appending to one slice would leave four times its size in garbage.
type pile[T any] struct {
	full [][]T
	top  []T
}

func (p *pile[T]) add(element T) {
	const chunkLength = 1 << 14
	if len(p.top) == chunkLength {
		p.full = append(p.full, p.top)
		p.top = make([]T, 0, chunkLength)
	}
	p.top = append(p.top, element)
}

func (p *pile[T]) take() []T {
	all := slices.Concat(append(p.full, p.top)...)
	*p = pile[T]{}
	return all
}

// fewRanges is the length below which comparing is quicker than a radix pass.
const fewRanges = 64

// sort4 orders ranges by their first address, a byte at a time from the lowest. For a million it is
// several times as quick as slices.SortFunc, and its time stays linear.
func sort4(ranges []Range4) {
	if len(ranges) < fewRanges {
		slices.SortFunc(ranges, func(a, b Range4) int { return cmp.Compare(a.First, b.First) })
		return
	}
	from, to := ranges, make([]Range4, len(ranges))
	for shift := 0; shift < 32; shift += 8 { // an even number of passes ends in ranges
		var next [256]int
		for _, r := range from {
			next[byte(r.First>>shift)]++
		}
		countsToOffsets(&next)
		for _, r := range from {
			digit := byte(r.First >> shift)
			to[next[digit]] = r
			next[digit]++
		}
		from, to = to, from
	}
}

// sort6 orders ranges whose first addresses share depth leading bytes. It works in place, from the
// highest byte, since few of the sixteen are needed to tell addresses apart.
func sort6(ranges []Range6, depth int) {
	if len(ranges) < fewRanges || depth == 16 {
		slices.SortFunc(ranges, func(a, b Range6) int {
			if a.First.Hi != b.First.Hi {
				return cmp.Compare(a.First.Hi, b.First.Hi)
			}
			return cmp.Compare(a.First.Lo, b.First.Lo)
		})
		return
	}
	var counts [256]int
	for i := range ranges {
		counts[ranges[i].First.byteAt(depth)]++
	}
	next := counts
	countsToOffsets(&next)
	start := 0
	for bucket, count := range counts {
		end := start + count
		for next[bucket] < end {
			r := &ranges[next[bucket]]
			home := r.First.byteAt(depth)
			*r, ranges[next[home]] = ranges[next[home]], *r
			next[home]++
		}
		if count > 1 {
			sort6(ranges[start:end], depth+1)
		}
		start = end
	}
}

func (n Uint128) byteAt(i int) byte {
	if i < 8 {
		return byte(n.Hi >> (56 - 8*i))
	}
	return byte(n.Lo >> (120 - 8*i))
}

// countsToOffsets turns the size of each bucket into the place where it starts.
func countsToOffsets(buckets *[256]int) {
	offset := 0
	for i, count := range buckets {
		buckets[i] = offset
		offset += count
	}
}

// coalesce4 joins the sorted ranges that overlap or touch, in place.
func coalesce4(sorted []Range4) []Range4 {
	joined := sorted[:0]
	for _, r := range sorted {
		if n := len(joined) - 1; n >= 0 && uint64(r.First) <= uint64(joined[n].Last)+1 {
			joined[n].Last = max(joined[n].Last, r.Last)
		} else {
			joined = append(joined, r)
		}
	}
	return trim(joined)
}

// coalesce6 is coalesce4 for IPv6.
func coalesce6(sorted []Range6) []Range6 {
	joined := sorted[:0]
	for _, r := range sorted {
		switch n := len(joined) - 1; {
		case n < 0 || joined[n].Last.Less(r.First) && joined[n].Last.next() != r.First:
			joined = append(joined, r)
		case joined[n].Last.Less(r.Last):
			joined[n].Last = r.Last
		}
	}
	return trim(joined)
}

// trim lets go of an array that is mostly unused.
func trim[T any](s []T) []T {
	if len(s) < cap(s)/2 {
		return append([]T(nil), s...)
	}
	return s
}
