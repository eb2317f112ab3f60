package maps

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"go4.org/netipx"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
	"github.com/xdplimit/xdplimit/policy"
)

// AutoBan is a ban that the kernel decided.
type AutoBan struct {
	Source         netip.Prefix
	Rule           string // whose limits the source exceeded
	Scope          policy.Scope
	Observed       bool // reported, not enforced
	Level          int  // 1 for a first ban, and one more for each repeat
	Age, Remaining time.Duration
}

// autoBanCache spares an idle agent the search of the whole table: it holds while the kernel places no ban.
type autoBanCache struct {
	mu      sync.Mutex
	valid   bool
	placed  uint64 // the kernel's count of bans, from before the search
	records []autoBanRecord
}

type autoBanRecord struct {
	bpfobj.CAutoBan
	state timed
}

func (c *autoBanCache) forget() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.valid = false
}

// AutoBans lists the automatic bans that hold now, in no order. If the table cannot be read, it gives the last reading.
func (s *State) AutoBans() []AutoBan {
	d := s.current
	records, now := d.autoBanRecords()
	names := d.registry.ruleNames()
	bans := make([]AutoBan, 0, len(records))
	for _, record := range records {
		if masks, holds := d.holds(record, now); holds {
			bans = append(bans, record.describe(prefixUnder(masks, record.Source, record.Ipv6), names[record.Rule], now))
		}
	}
	return bans
}

// CountAutoBans is what AutoBans would return, in numbers.
func (s *State) CountAutoBans() (enforced, observed int) {
	records, now := s.current.autoBanRecords()
	for _, record := range records {
		if _, holds := s.current.holds(record, now); holds && record.Observed {
			observed++
		} else if holds {
			enforced++
		}
	}
	return enforced, observed
}

func (r autoBanRecord) describe(source netip.Prefix, rule string, now moment) AutoBan {
	ban := AutoBan{
		Source: source, Rule: rule, Scope: policy.ScopeRule, Observed: r.Observed,
		Level: int(r.state.note() % uint32(bpfobj.CTimedLayoutTIMED_NOTE_KEEP)),
		Age:   time.Duration(now.Coarse - r.Since), Remaining: time.Duration(r.state.expiry() - now.Coarse),
	}
	if r.Host {
		ban.Scope = policy.ScopeHost
	}
	return ban
}

// holds reports whether a ban has not ended and the policy still looks for its salt, and with which masks.
func (d *Datapath) holds(record autoBanRecord, now moment) ([2]bpfobj.CAddress, bool) {
	compiled := d.policy.first()
	rule := &compiled.Rules[record.Rule]
	masks, enforced, observed := rule.Ban.Masks, rule.Enforced.BanSalt, rule.Observed.BanSalt
	if record.Host {
		rule = &compiled.Rules[bpfobj.CRuleLayoutNO_RULE]
		masks, enforced, observed = compiled.HostBanMasks, rule.Enforced.HostBanSalt, rule.Observed.HostBanSalt
	}
	return masks, now.Coarse < record.state.expiry() && (record.Salt == enforced || record.Salt == observed)
}

// rekeyAutoBans places anew the bans that held under the policy before, and that this one would not find because it
// bans another prefix or scope, or could not name because their rule is gone.
func (d *Datapath) rekeyAutoBans(before *Datapath) error {
	if before == nil {
		return nil
	}
	records, now := before.autoBanRecords()
	names := before.registry.ruleNames()
	var lost []AutoBan
	for _, record := range records {
		_, held := before.holds(record, now)
		_, holds := d.holds(record, now)
		if held && !record.Observed && (!holds || d.policy.first().Rules[record.Rule].Enforced.BanSalt == 0) {
			offender := fromAddress(record.Source, record.Ipv6)
			lost = append(lost, record.describe(netip.PrefixFrom(offender, offender.BitLen()), names[record.Rule], now))
		}
	}
	return d.state.RestoreAutoBans(lost)
}

// autoBanRecords may include bans that have ended by the moment that it returns.
func (d *Datapath) autoBanRecords() ([]autoBanRecord, moment) {
	s, cache := d.state, &d.state.autoBans
	now, err := s.clock.now()
	if err != nil || !d.constants.AutoBans {
		return nil, now
	}
	cache.mu.Lock()
	defer cache.mu.Unlock()
	placed, err := s.incidents(bpfobj.CIncidentINCIDENT_AUTO_BAN)
	if err != nil || cache.valid && placed == cache.placed {
		return cache.records, now
	}

	const column = int(bpfobj.CColumnCOLUMN_AUTO_BANS)
	_ = withView(d.maps[columnName(column)], func(slots []bpfobj.CSlot) {
		_ = withView(d.maps[extraName(column)], func(bans []bpfobj.CAutoBan) {
			cache.records, cache.placed, cache.valid = nil, placed, true
			for i := range slots {
				if state, live := liveState(&slots[i], now); live && state.isBan() {
					cache.records = append(cache.records, autoBanRecord{bans[i], state})
				}
			}
		})
	})
	return cache.records, now
}

// RestoreAutoBans puts bans back into the kernel, or moves the ends of those that it has. It skips bans that no rule
// could hold, and all of them while the policy only observes.
func (s *State) RestoreAutoBans(bans []AutoBan) error {
	now, err := s.clock.now()
	if err != nil || s.current.constants.Observe {
		return err
	}
	var requests []bpfobj.CSourceRequest
	for _, ban := range bans {
		rule := s.current.ruleToHold(ban)
		if rule == nil {
			continue
		}
		request := sourceRequest(ban.Source.Addr(), rule.Slot)
		request.Since, request.Until = now.Coarse-uint64(ban.Age), now.Coarse+uint64(ban.Remaining)
		request.Level = uint8(min(max(ban.Level, 1), int(bpfobj.CAutoBanLayoutMAX_BAN_LEVEL)))
		requests = append(requests, request)
	}
	return ask(s.current, variant{function: bpfobj.CProgXdplimitBan}, requests...)
}

// ruleToHold returns the ban's own rule if that still bans. A ban of the whole host can do with any that makes such.
func (d *Datapath) ruleToHold(ban AutoBan) *ruleEntry {
	rules := &d.policy.first().Rules
	if own := d.registry.rule(ban.Rule); own != nil && rules[own.Slot].Enforced.BanSalt != 0 {
		return own
	}
	return d.registry.ruleWhere(func(e ruleEntry) bool { return ban.Scope == policy.ScopeHost && rules[e.Slot].Ban.Host })
}

// Forget gives sources a clean slate: no automatic ban, no record of any, and full buckets. That covers the source at
// the start of each prefix, and every banned source that one overlaps.
func (s *State) Forget(prefixes ...netip.Prefix) error {
	var sources []netip.Addr
	var builder netipx.IPSetBuilder
	for _, prefix := range prefixes {
		sources = append(sources, prefix.Addr())
		builder.AddPrefix(prefix)
	}
	if bans := s.AutoBans(); len(bans) > 0 {
		covered, err := builder.IPSet()
		if err != nil {
			return err
		}
		ranges := covered.Ranges()
		for _, ban := range bans {
			if overlaps(ranges, netipx.RangeOfPrefix(ban.Source)) {
				sources = append(sources, ban.Source.Addr())
			}
		}
	}

	defer s.autoBans.forget()
	requests := make([]bpfobj.CSourceRequest, len(sources))
	for _, rule := range s.registry.Load().Rules[1:] {
		if !slices.ContainsFunc(rule.Limits, func(l limitEntry) bool { return l.Configured.Own() }) {
			continue
		}
		for i, source := range sources {
			requests[i] = sourceRequest(source, rule.Slot)
		}
		if err := ask(s.current, variant{function: bpfobj.CProgXdplimitForget}, requests...); err != nil {
			return err
		}
	}
	return nil
}

func overlaps(sorted []netipx.IPRange, r netipx.IPRange) bool {
	i, _ := slices.BinarySearchFunc(sorted, r.From(), func(have netipx.IPRange, from netip.Addr) int {
		return have.To().Compare(from)
	})
	return i < len(sorted) && sorted[i].Overlaps(r)
}

func sourceRequest(source netip.Addr, slot int) bpfobj.CSourceRequest {
	return bpfobj.CSourceRequest{Tuple: toTuple(Connection{Remote: netip.AddrPortFrom(source, 0)}), Rule: uint16(slot)}
}
