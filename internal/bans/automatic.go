package bans

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/xdplimit/xdplimit/internal/store"
	"github.com/xdplimit/xdplimit/maps"
)

// saveInterval is how often Tick saves the automatic bans, and so how many seconds of them a power cut can lose.
const saveInterval = 5 * time.Second

// savePause is the least time between two saves, for each ban that there is. It keeps a flood that earns bans from
// keeping the agent busy.
const savePause = 400 * time.Microsecond

type autoKey struct {
	source netip.Prefix
	rule   string
}

type savedAutoBan struct {
	store.AutoBan
	// keepUntil is set, on the running clock, when a start or a step of the clock leapt over the ban's end.
	keepUntil time.Duration
}

// SaveAutoBans stores the kernel's automatic bans, other than observed ones. Tick does so too; call it before exiting.
func (l *Ledger) SaveAutoBans() error { return l.saveAutoBans(l.begin()) }

func (l *Ledger) saveAutoBans(now instant) error {
	if l.stale {
		return nil // the kernel may lack bans that are still to be restored
	}
	var change store.Change
	enforced := l.enforcedAutoBans(now.wall)
	for key, ban := range enforced {
		if saved, ok := l.autoBans[key]; !ok || !sameAutoBan(saved.AutoBan, ban) {
			change.Put.AutoBans = append(change.Put.AutoBans, ban)
		}
	}
	for key, saved := range l.autoBans {
		if _, ok := enforced[key]; !ok && now.running >= saved.keepUntil {
			change.Delete.AutoBans = append(change.Delete.AutoBans, saved.AutoBan)
		}
	}
	if err := l.store.Write(change); err != nil {
		return fmt.Errorf("save the automatic bans: %w", err)
	}
	for _, ban := range change.Delete.AutoBans {
		delete(l.autoBans, autoKey{ban.Source, ban.Rule})
	}
	for _, ban := range change.Put.AutoBans {
		l.autoBans[autoKey{ban.Source, ban.Rule}] = savedAutoBan{AutoBan: ban}
	}
	return nil
}

// sameAutoBan allows for the kernel's coarse clock, so that a ban is written once and its end does not creep.
func sameAutoBan(a, b store.AutoBan) bool {
	return a.Level == b.Level && a.Scope == b.Scope && a.End.Sub(b.End).Abs() <= 2*clockSlack
}

func dated(ban maps.AutoBan, now time.Time) store.AutoBan {
	return store.AutoBan{
		Source: ban.Source, Rule: ban.Rule, Scope: ban.Scope, Level: ban.Level,
		Start: now.Add(-ban.Age), End: now.Add(ban.Remaining),
	}
}

func (l *Ledger) enforcedAutoBans(now time.Time) map[autoKey]store.AutoBan {
	bans := l.kernel.AutoBans()
	enforced := make(map[autoKey]store.AutoBan, len(bans))
	for _, ban := range bans {
		if !ban.Observed {
			enforced[autoKey{ban.Source, ban.Rule}] = dated(ban, now)
		}
	}
	return enforced
}

// restoreAutoBans gives the kernel each automatic ban with the time that the wall clock leaves it.
func (l *Ledger) restoreAutoBans(now instant) error {
	// The kernel's own bans are dated by the wall clock as it stood before the step.
	enforced := l.enforcedAutoBans(l.origin.Add(now.running))
	var restore []maps.AutoBan
	add := func(ban store.AutoBan) {
		restore = append(restore, maps.AutoBan{
			Source: ban.Source, Rule: ban.Rule, Scope: ban.Scope, Level: ban.Level,
			Age: max(0, now.wall.Sub(ban.Start)), Remaining: max(0, ban.End.Sub(now.wall)),
		})
	}
	for key, saved := range l.autoBans {
		if _, ok := enforced[key]; ok {
			continue
		}
		if saved.End.After(now.wall) {
			add(saved.AutoBan)
			saved.keepUntil = 0
		} else {
			saved.keepUntil = now.running + retention
		}
		l.autoBans[key] = saved
	}
	for key, ban := range enforced {
		if !l.origin.Equal(now.origin()) {
			add(ban)
		}
		if saved, ok := l.autoBans[key]; ok && !ban.End.After(now.wall) {
			saved.keepUntil = now.running + retention
			l.autoBans[key] = saved
		}
	}
	err := l.kernel.RestoreAutoBans(restore)
	if len(restore) > 0 {
		l.redated = l.clock.Running()
	}
	if err != nil {
		return fmt.Errorf("restore %d automatic bans: %w", len(restore), err)
	}
	return nil
}
