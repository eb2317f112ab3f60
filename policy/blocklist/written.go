package blocklist

import (
	"io"
	"net/netip"
	"slices"

	"go4.org/netipx"
)

// Written is a list whose entries are kept apart, even those that touch or overlap.
type Written struct {
	*List
	entries []netipx.IPRange
}

// ReadAsWritten is Read, but also keeps each entry, at some cost in memory.
func ReadAsWritten(r io.Reader, name string) (*Written, error) {
	c := &collector{name: name, keepEntries: true}
	list, err := c.collect(r)
	if err == nil {
		err = list.Err()
	}
	if err != nil {
		return nil, err
	}
	return &Written{list, c.entries}, nil
}

// Prefixes returns the entries, sorted and each once. A range gives the fewest prefixes that cover it.
func (w *Written) Prefixes() []netip.Prefix { return prefixesOf(w.entries) }

// GuardedPrefixes is Prefixes for the addresses of Guarded: an entry loses the ranges of LeftOut that it covers.
func (w *Written) GuardedPrefixes() []netip.Prefix {
	guarded := make([]netipx.IPRange, 0, len(w.entries))
	for _, entry := range w.entries {
		if covered := privateInside(entry); len(covered) > 0 {
			guarded = append(guarded, subtract([]netipx.IPRange{entry}, covered)...)
		} else {
			guarded = append(guarded, entry)
		}
	}
	return prefixesOf(guarded)
}

func prefixesOf(ranges []netipx.IPRange) []netip.Prefix {
	prefixes := make([]netip.Prefix, 0, len(ranges))
	for _, r := range ranges {
		prefixes = r.AppendPrefixes(prefixes)
	}
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	return slices.Compact(prefixes)
}
