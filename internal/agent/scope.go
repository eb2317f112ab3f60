package agent

import (
	"bytes"
	"encoding/gob"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/xdplimit/xdplimit/loader"
	"github.com/xdplimit/xdplimit/policy"
	"github.com/xdplimit/xdplimit/policy/addrset"
)

// scopeFile, in the state folder, tells the next agent whom the bans reached under this one's policy. It is
// binary, since the allow list may have millions of entries.
const scopeFile = "scope.gob"

// A scope is the part of a policy that decides whom a ban reaches. The zero value reaches nobody.
type scope struct {
	Enforced   bool
	Allowed    addrset.Set
	Interfaces []string // as the policy selects them
}

func (e *edition) scope() scope {
	return scope{Enforced: e.policy.Mode != policy.Observe, Allowed: *e.allowed(), Interfaces: e.policy.Interfaces}
}

// holds reports whether a ban of addr drops its packets on the scope's interfaces.
func (s scope) holds(addr netip.Addr) bool { return s.Enforced && !s.Allowed.Contains(addr) }

func (s scope) equal(other scope) bool {
	return s.Enforced == other.Enforced && s.Allowed.Equal(&other.Allowed) && slices.Equal(s.Interfaces, other.Interfaces)
}

// newlyWatches reports whether the packets of addr may come by an interface that only the later scope selects.
// They need not come by the way that leads to addr, so any new interface counts unless that way was watched before.
func (a *Agent) newlyWatches(before, after scope, addr netip.Addr) bool {
	if slices.Equal(before.Interfaces, after.Interfaces) {
		return false
	}
	old, oldErr := a.selected(before)
	next, nextErr := a.selected(after)
	if oldErr != nil || nextErr != nil {
		return true
	}
	if routes, err := netlink.RouteGet(addr.AsSlice()); err == nil && len(routes) > 0 &&
		slices.Contains(old, routes[0].LinkIndex) {
		return false
	}
	return slices.ContainsFunc(next, func(index int) bool { return !slices.Contains(old, index) })
}

// selected returns the indexes of the interfaces that a scope filters.
func (a *Agent) selected(s scope) (indexes []int, err error) {
	survey, err := loader.TakeSurvey(loader.Selection{Interfaces: s.Interfaces}, a.cfg.PinDir)
	for _, site := range survey.Interfaces {
		if !site.EgressOnly {
			indexes = append(indexes, site.Index)
		}
	}
	return indexes, err
}

// recordScope is no condition of a change: lastScope copes with a record that is missing or cut short.
func (a *Agent) recordScope() {
	now := a.current.scope()
	if a.recorded != nil && a.recorded.equal(now) {
		return
	}
	var record bytes.Buffer
	err := gob.NewEncoder(&record).Encode(now)
	if err == nil {
		err = os.WriteFile(filepath.Join(a.cfg.StateDir, scopeFile), record.Bytes(), 0o600)
	}
	if a.recorded = &now; err != nil {
		a.recorded = nil
		a.log.Warn("the next start cannot tell whom the bans reach now", "error", err)
	}
}

// lastScope returns what an earlier agent recorded, or else presumed.
func (a *Agent) lastScope(presumed scope) (last scope) {
	record, err := os.ReadFile(filepath.Join(a.cfg.StateDir, scopeFile))
	if err != nil || gob.NewDecoder(bytes.NewReader(record)).Decode(&last) != nil {
		return presumed
	}
	return last
}
