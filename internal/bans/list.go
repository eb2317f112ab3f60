package bans

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/xdplimit/xdplimit/internal/store"
	"github.com/xdplimit/xdplimit/maps"
	"github.com/xdplimit/xdplimit/policy"
)

// Entry is a ban that has not ended.
type Entry struct {
	store.Ban
	Auto *Automatic // nil for an operator's ban
}

// Automatic is what only an automatic ban has.
type Automatic struct {
	Rule     string
	Scope    policy.Scope
	Level    int
	Observed bool // reported, but not enforced
}

// List returns the operator's bans and then the automatic ones, each in the order of their addresses. It only reads.
func (l *Ledger) List() []Entry {
	now := l.clock.read().wall
	prefixes := make([]netip.Prefix, 0, len(l.bans))
	for p := range l.bans {
		prefixes = append(prefixes, p)
	}
	automatic := l.kernel.AutoBans()
	entries := make([]Entry, 0, len(prefixes)+len(automatic))
	for _, p := range distinct(prefixes) {
		entries = l.appendBans(entries, p, now)
	}
	return appendAutoBans(entries, automatic, now)
}

// Covering returns the bans that hold addr: the operator's, narrowest first, then the automatic ones. It only reads.
func (l *Ledger) Covering(addr netip.Addr) []Entry {
	now, target := l.clock.read().wall, single(addr)
	var entries []Entry
	for p := range widening(target) {
		entries = l.appendBans(entries, p, now)
	}
	elsewhere := func(ban maps.AutoBan) bool { return !ban.Source.Overlaps(target) }
	return appendAutoBans(entries, slices.DeleteFunc(l.kernel.AutoBans(), elsewhere), now)
}

// Counts is how many bans and allowances have not ended.
type Counts struct{ Operator, Automatic, Observed, Allowances int }

// Count is what List and Allowances would return, in numbers. It only reads.
func (l *Ledger) Count() Counts {
	now := l.clock.read().wall
	counts := Counts{Allowances: len(l.allowedPrefixes(now))}
	for _, bans := range l.bans {
		for _, ban := range bans {
			if remaining(ban, now) > 0 {
				counts.Operator++
			}
		}
	}
	counts.Automatic, counts.Observed = l.kernel.CountAutoBans()
	return counts
}

func (l *Ledger) appendBans(entries []Entry, p netip.Prefix, now time.Time) []Entry {
	first := len(entries)
	for _, ban := range l.bans[p] {
		if remaining(ban, now) > 0 {
			entries = append(entries, Entry{Ban: ban})
		}
	}
	slices.SortFunc(entries[first:], func(a, b Entry) int { return strings.Compare(a.Tag, b.Tag) })
	return entries
}

func appendAutoBans(entries []Entry, bans []maps.AutoBan, now time.Time) []Entry {
	slices.SortFunc(bans, func(a, b maps.AutoBan) int {
		return cmp.Or(comparePrefixes(a.Source, b.Source), strings.Compare(a.Rule, b.Rule))
	})
	for _, ban := range bans {
		record, reason := dated(ban, now), "over the limits of rule "+ban.Rule
		entries = append(entries, Entry{
			Ban:  store.Ban{Prefix: ban.Source, Reason: reason, Created: record.Start, End: record.End},
			Auto: &Automatic{Rule: ban.Rule, Scope: ban.Scope, Level: ban.Level, Observed: ban.Observed},
		})
	}
	return entries
}
