package addrtable

import "math"

// spanBits is the width of a range's span, and the larger of its two units.
const spanBits = 32

type ranges6 []range6

// Scramble is the datapath's hash_finish.
func Scramble(word uint64) uint64 { return (word ^ word>>32) * 0x9e3779b97f4a7c15 }

// add6 appends a run of addresses: its whole /64s to the wide space if they are several, and the rest to the narrow.
func (l *layout) add6(first, last key, class uint16) {
	if first.Hi != last.Hi && first.Lo != 0 {
		l.narrow.add(Scramble(first.Hi), first.Lo, math.MaxUint64, class)
		first = key{Hi: first.Hi + 1}
	}
	if first.Hi != last.Hi && last.Lo != math.MaxUint64 {
		l.narrow.add(Scramble(last.Hi), 0, last.Lo, class)
		last = key{Hi: last.Hi - 1, Lo: math.MaxUint64}
	}
	if first.Hi == last.Hi {
		l.narrow.add(Scramble(first.Hi), first.Lo, last.Lo, class)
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
