package bans

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplimit/xdplimit/internal/store"
	"github.com/xdplimit/xdplimit/policy"
)

// heldBans is one reading of the automatic bans that the kernel enforces.
type heldBans struct {
	bans map[autoKey]store.AutoBan

	// These are made by the first search.
	sorted  []store.AutoBan // by source
	lengths map[int]bool    // of the sources
}

func (l *Ledger) heldAutoBans(now time.Time) *heldBans {
	return &heldBans{bans: l.enforcedAutoBans(now)}
}

// succeed reports whether a ban lives on to its end under another prefix or rule, as after a change of policy.
func (h *heldBans) succeed(old store.AutoBan) bool {
	return h.anyLike(old, func(ban store.AutoBan) bool { return old.End.Sub(ban.End) <= endSlack })
}

// anyLike reports whether accept takes one of the bans that a change of policy could have made of old.
func (h *heldBans) anyLike(old store.AutoBan, accept func(store.AutoBan) bool) bool {
	if h.lengths == nil {
		h.index()
	}
	for bits := range h.lengths {
		around := netip.PrefixFrom(old.Source.Addr(), min(bits, old.Source.Bits())).Masked()
		i, _ := slices.BinarySearchFunc(h.sorted, around, func(ban store.AutoBan, p netip.Prefix) int {
			return comparePrefixes(ban.Source, p)
		})
		for _, ban := range h.sorted[i:] {
			if !ban.Source.Overlaps(old.Source) {
				break
			}
			sameOwner := ban.Rule == old.Rule || ban.Scope == policy.ScopeHost && old.Scope == policy.ScopeHost
			if sameOwner && accept(ban) {
				return true
			}
		}
	}
	return false
}

func (h *heldBans) index() {
	h.sorted = slices.SortedFunc(maps.Values(h.bans), func(a, b store.AutoBan) int {
		return comparePrefixes(a.Source, b.Source)
	})
	h.lengths = map[int]bool{}
	for _, ban := range h.sorted {
		h.lengths[ban.Source.Bits()] = true
	}
}
