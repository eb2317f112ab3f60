package addrset

import (
	"cmp"
	"slices"
)

// fewItems is the length below which comparing is quicker than a radix pass.
const fewItems = 32

// sort4 orders ranges by their first address, a byte at a time from the lowest. For a million it is
// several times as quick as slices.SortFunc, and its time stays linear.
func sort4(ranges []Range4) {
	if len(ranges) < fewItems {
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

// SortBy orders items by a 128-bit key, in place and in linear time.
func SortBy[T any](items []T, key func(*T) Uint128) { sortFrom(items, key, 0) }

// sortFrom orders items whose keys share depth leading bytes. It works from the highest byte, since
// few of the sixteen are needed to tell addresses apart.
func sortFrom[T any](items []T, key func(*T) Uint128, depth int) {
	if len(items) < fewItems || depth == 16 {
		for i := 1; i < len(items); i++ {
			item, own, j := items[i], key(&items[i]), i
			for ; j > 0 && own.Less(key(&items[j-1])); j-- {
				items[j] = items[j-1]
			}
			items[j] = item
		}
		return
	}
	var counts [256]int
	for i := range items {
		counts[key(&items[i]).byteAt(depth)]++
	}
	next := counts
	countsToOffsets(&next)
	start := 0
	for bucket, count := range counts {
		end := start + count
		for next[bucket] < end {
			r := &items[next[bucket]]
			home := key(r).byteAt(depth)
			*r, items[next[home]] = items[next[home]], *r
			next[home]++
		}
		if count > 1 {
			sortFrom(items[start:end], key, depth+1)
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
