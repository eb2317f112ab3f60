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
	var bans []AutoBan
	s.current.eachAutoBan(func(ban AutoBan, _ autoBanRecord, holds bool) {
		if holds {
			bans = append(bans, ban)
		}
	})
	return bans
}

// eachAutoBan visits the bans that have not ended. One holds only while the policy looks for its salt.
func (d *Datapath) eachAutoBan(visit func(ban AutoBan, record autoBanRecord, holds bool)) {
	now, err := d.state.clock.now()
	if err != nil || !d.constants.AutoBans {
		return
	}
	compiled, names := d.policy.first(), map[uint16]string{}
	for _, rule := range d.registry.Rules[1:] {
		names[uint16(rule.Slot)] = rule.Name
	}

	for _, record := range d.autoBanRecords(now) {
		rule := &compiled.Rules[record.Rule]
		ban := AutoBan{
			Rule: names[record.Rule], Scope: policy.ScopeRule, Observed: record.Observed, Level: int(record.state.note()),
			Age: time.Duration(now.Coarse - record.Since), Remaining: time.Duration(record.state.expiry() - now.Coarse),
		}
		masks, salts := rule.Ban.Masks, []uint64{rule.Enforced.BanSalt, rule.Observed.BanSalt}
		if record.Host {
			anyRule := &compiled.Rules[bpfobj.CRuleLayoutNO_RULE]
			ban.Scope = policy.ScopeHost
			masks, salts = compiled.HostBanMasks, []uint64{anyRule.Enforced.HostBanSalt, anyRule.Observed.HostBanSalt}
		}
		if ban.Remaining > 0 {
			ban.Source = prefixUnder(masks, record.Source, record.Ipv6)
			visit(ban, record, slices.Contains(salts, record.Salt))
		}
	}
}

// rekeyAutoBans places anew the bans that held under the policy before, and that this one would not find because it
// bans another prefix or scope.
func (d *Datapath) rekeyAutoBans(before *Datapath) error {
	if before == nil || !before.constants.AutoBans {
		return nil
	}
	held := map[bpfobj.CAutoBan]bool{}
	before.eachAutoBan(func(_ AutoBan, record autoBanRecord, holds bool) { held[record.CAutoBan] = holds })
	var lost []AutoBan
	d.eachAutoBan(func(ban AutoBan, record autoBanRecord, holds bool) {
		if held[record.CAutoBan] && !holds && !ban.Observed {
			offender := fromAddress(record.Source, record.Ipv6)
			ban.Source = netip.PrefixFrom(offender, offender.BitLen())
			lost = append(lost, ban)
		}
	})
	return d.state.RestoreAutoBans(lost)
}

func (d *Datapath) autoBanRecords(now moment) []autoBanRecord {
	s, cache := d.state, &d.state.autoBans
	cache.mu.Lock()
	defer cache.mu.Unlock()
	placed, err := s.incidents(bpfobj.CIncidentINCIDENT_AUTO_BAN)
	if err != nil || cache.valid && placed == cache.placed {
		return cache.records
	}

	const column = int(bpfobj.CColumnCOLUMN_AUTO_BANS)
	_ = withView(d.maps[columnName(column)], func(slots []bpfobj.CSlot) {
		_ = withView(d.maps[extraName(column)], func(bans []bpfobj.CAutoBan) {
			cache.records, cache.placed, cache.valid = nil, placed, true
			for i := range slots {
				if state, live := liveState(&slots[i], now); live && state.rank() == uint64(bpfobj.CAutoBanLayoutRANK_BANNED) {
					cache.records = append(cache.records, autoBanRecord{bans[i], state})
				}
			}
		})
	})
	return cache.records
}

// RestoreAutoBans puts bans back into the kernel, or moves the ends of those that it has. It skips bans whose rule no
// longer bans, and all of them while the policy only observes.
func (s *State) RestoreAutoBans(bans []AutoBan) error {
	now, err := s.clock.now()
	if err != nil || s.current.constants.Observe {
		return err
	}
	var requests []bpfobj.CSourceRequest
	for _, ban := range bans {
		rule := s.registry.Load().rule(ban.Rule)
		if rule == nil || s.current.policy.first().Rules[rule.Slot].Enforced.BanSalt == 0 {
			continue
		}
		request := sourceRequest(ban.Source.Addr(), rule.Slot)
		request.Since, request.Until = now.Coarse-uint64(ban.Age), now.Coarse+uint64(ban.Remaining)
		request.Level = uint8(min(max(ban.Level, 1), int(bpfobj.CAutoBanLayoutMAX_BAN_LEVEL)))
		requests = append(requests, request)
	}
	return ask(s.current, variant{function: bpfobj.CProgXdplimitBan}, requests...)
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
