package addrtable

import (
	"container/heap"
	"fmt"
	"math"
	"math/bits"

	"github.com/xdplimit/xdplimit/policy/addrset"
)

// edges are the ascending addresses at which one family of a set starts and stops holding, in turn.
type edges struct {
	count int
	at    func(int) key
}

var lastKey = key{Hi: math.MaxUint64, Lo: math.MaxUint64}

func edgesOf4(ranges []addrset.Range4) edges {
	return edges{2 * len(ranges), func(i int) key {
		if i%2 == 0 {
			return key{Lo: uint64(ranges[i/2].First)}
		}
		return key{Lo: uint64(ranges[i/2].Last) + 1}
	}}
}

func edgesOf6(ranges []addrset.Range6) edges {
	count := 2 * len(ranges)
	if count > 0 && ranges[len(ranges)-1].Last == lastKey {
		count-- // the last range never stops
	}
	return edges{count, func(i int) key {
		if i%2 == 0 {
			return ranges[i/2].First
		}
		return successor(ranges[i/2].Last)
	}}
}

func successor(k key) key {
	lo, carry := bits.Add64(k.Lo, 1, 0)
	return key{Hi: k.Hi + carry, Lo: lo}
}

func predecessor(k key) key {
	lo, borrow := bits.Sub64(k.Lo, 1, 0)
	return key{Hi: k.Hi - borrow, Lo: lo}
}

// sweep emits, in order, each longest run of addresses that the same sets hold, if any do.
func sweep(sets []edges, classes *classifier, emit func(first, last key, class uint16)) error {
	var pending cursors
	for i, set := range sets {
		if set.count > 0 {
			pending = append(pending, cursor{at: set.at(0), set: i})
		}
	}
	heap.Init(&pending)

	holders, held := make(bitset, (len(sets)+7)/8), 0
	for len(pending) > 0 {
		first := pending[0].at
		for len(pending) > 0 && pending[0].at == first {
			c := &pending[0]
			holders.flip(c.set)
			held += 1 - 2*(c.edge%2)
			if c.edge++; c.edge == sets[c.set].count {
				heap.Pop(&pending)
				continue
			}
			c.at = sets[c.set].at(c.edge)
			heap.Fix(&pending, 0)
		}
		if held == 0 {
			continue
		}
		class, err := classes.of(holders)
		if err != nil {
			return err
		}
		last := lastKey
		if len(pending) > 0 {
			last = predecessor(pending[0].at)
		}
		emit(first, last, class)
	}
	return nil
}

// cursor is the next edge of one set.
type cursor struct {
	at        key
	set, edge int
}

// cursors is a heap with the lowest address on top.
type cursors []cursor

func (h *cursors) Len() int           { return len(*h) }
func (h *cursors) Less(i, j int) bool { return (*h)[i].at.Less((*h)[j].at) }
func (h *cursors) Swap(i, j int)      { (*h)[i], (*h)[j] = (*h)[j], (*h)[i] }

func (h *cursors) Push(c any) {
	*h = append(*h, c.(cursor)) //nolint:errcheck // The heap holds only cursors.
}

func (h *cursors) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}

// bitset is a combination of sets, with a bit for each.
type bitset []byte

func (b bitset) flip(i int) { b[i/8] ^= 1 << (i % 8) }

func (b bitset) indexes() []int {
	var indexes []int
	for i, octet := range b {
		for ; octet != 0; octet &= octet - 1 {
			indexes = append(indexes, 8*i+bits.TrailingZeros8(octet))
		}
	}
	return indexes
}

// classifier numbers combinations of sets in the order in which they turn up.
type classifier struct {
	numbers map[string]uint16
	members [][]int
}

func newClassifier() *classifier {
	return &classifier{numbers: map[string]uint16{}, members: [][]int{nil}}
}

// of returns the class of a combination that is not empty.
func (c *classifier) of(holders bitset) (uint16, error) {
	if class, ok := c.numbers[string(holders)]; ok {
		return class, nil
	}
	if len(c.members) == MaxClasses {
		return 0, fmt.Errorf(
			"the address lists overlap in more than %d combinations: merge the lists that are used alike", MaxClasses-1)
	}
	class := uint16(len(c.members))
	c.numbers[string(holders)] = class
	c.members = append(c.members, holders.indexes())
	return class, nil
}
