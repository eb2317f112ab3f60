package maps

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
)

// The index of the overrides is a bit filter over their keys, and each family's list of prefix lengths. Programs read
// both while they change, so whatever an entry needs is never absent, and a length never moves.

const filterWords = 1 << bpfobj.COverrideLayoutOVERRIDE_FILTER_BITS / 64

// filterBit must agree with override_may_exist.
func filterBit(key bpfobj.COverrideKey) (word, bit uint64) {
	bytes := key.Prefix.Bytes[:]
	sum := binary.LittleEndian.Uint64(bytes)*0xbf58476d1ce4e5b9 + binary.LittleEndian.Uint64(bytes[8:]) + key.Length
	index := (sum ^ sum>>32) * 0x9e3779b97f4a7c15 >> (64 - bpfobj.COverrideLayoutOVERRIDE_FILTER_BITS)
	return index / 64, 1 << (index % 64)
}

// lengthSet says, by family, which prefix lengths are in use.
type lengthSet [2][len(bpfobj.CLengths{}.Lengths)]bool

func lengthsOf(keys []bpfobj.COverrideKey) (used lengthSet) {
	for _, key := range keys {
		ipv4 := key.Length >= mappedBits && netip.AddrFrom16(key.Prefix.Bytes).Is4In6()
		used[family(!ipv4)][key.Length] = true
	}
	return used
}

// indexOverrides adds the keys to the index.
func (d *Datapath) indexOverrides(keys []bpfobj.COverrideKey) error {
	for f, used := range lengthsOf(keys) {
		list := &d.shared.first().OverrideLengths[f]
		for length, isUsed := range used {
			if entry := uint32(length + 1); isUsed && !slices.Contains(list.Lengths[:], entry) {
				hole := slices.Index(list.Lengths[:], 0)
				atomic.StoreUint32(&list.Lengths[hole], entry)
			}
		}
		countLengths(list)
	}
	return withView(d.maps[bpfobj.CMapOverrideFilter], func(filter []uint64) {
		for _, key := range keys {
			word, bit := filterBit(key)
			atomic.OrUint64(&filter[word], bit)
		}
	})
}

// reindexOverrides takes out of the index all that the keys do not need.
func (d *Datapath) reindexOverrides(keys []bpfobj.COverrideKey) error {
	for f, used := range lengthsOf(keys) {
		list := &d.shared.first().OverrideLengths[f]
		for i, entry := range list.Lengths {
			if entry != 0 && !used[entry-1] {
				atomic.StoreUint32(&list.Lengths[i], 0)
			}
		}
		countLengths(list)
	}
	needed := make([]uint64, filterWords)
	for _, key := range keys {
		word, bit := filterBit(key)
		needed[word] |= bit
	}
	return withView(d.maps[bpfobj.CMapOverrideFilter], func(filter []uint64) {
		for i, word := range needed {
			if filter[i] != word {
				atomic.StoreUint64(&filter[i], word)
			}
		}
	})
}

func countLengths(list *bpfobj.CLengths) {
	count := len(list.Lengths)
	for count > 0 && list.Lengths[count-1] == 0 {
		count--
	}
	atomic.StoreUint32(&list.Count, uint32(count))
}
