package maps

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go4.org/netipx"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
	"github.com/xdplimit/xdplimit/policy"
)

// AutoBan is a ban that the kernel decided.
type AutoBan struct {
	Source         netip.Prefix
	Offender       netip.Addr // the address in Source whose packet earned the ban
	Rule           string     // whose limits the source exceeded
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
	index int // of its slot
}

func (r autoBanRecord) offender() netip.Addr { return fromAddress(r.Source, r.Ipv6) }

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
		Source: source, Offender: r.offender(), Rule: rule, Scope: policy.ScopeRule, Observed: r.Observed,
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

// banKey is what the kernel finds a ban by.
type banKey struct {
	salt   uint64
	source netip.Prefix
}

// banKeyOf is where a rule would put its ban of an address.
func (d *Datapath) banKeyOf(offender netip.Addr, slot int) banKey {
	compiled := d.policy.first()
	rule := &compiled.Rules[slot]
	salt, masks := rule.Enforced.BanSalt, rule.Ban.Masks
	if rule.Ban.Host {
		salt, masks = rule.Enforced.HostBanSalt, compiled.HostBanMasks
	}
	return banKey{salt, prefixUnder(masks, toAddress(offender), offender.Is6())}
}

// misplacedAutoBans finds the bans that this policy or the other one holds, and to which this one gives another prefix,
// scope or rule. It returns those that are yet to be placed, and the records that they supersede. Where several bans
// become one, the last to end holds. The other policy may be nil.
func (d *Datapath) misplacedAutoBans(other *Datapath) (missing []AutoBan, superseded []autoBanRecord) {
	if d.constants.Observe {
		return nil, nil
	}
	d.state.autoBans.forget()
	records, now := d.autoBanRecords()
	other = cmp.Or(other, d)
	names, otherNames := d.registry.ruleNames(), other.registry.ruleNames()

	moving, settled := map[banKey]AutoBan{}, map[banKey]time.Duration{}
	for _, record := range records {
		masks, holds := other.holds(record, now)
		name := otherNames[record.Rule]
		if !holds {
			masks, holds = d.holds(record, now)
			name = names[record.Rule]
		}
		if !holds || record.Observed {
			continue
		}
		ban := record.describe(prefixUnder(masks, record.Source, record.Ipv6), name, now)
		rule := d.ruleToHold(ban)
		if rule == nil {
			continue
		}
		key := d.banKeyOf(ban.Offender, rule.Slot)
		if key.salt != record.Salt {
			superseded = append(superseded, record)
		}
		if key.salt == record.Salt && rule.Slot == int(record.Rule) {
			settled[key] = ban.Remaining
		} else if ban.Remaining > moving[key].Remaining {
			moving[key] = ban
		}
	}
	for key, ban := range moving {
		if ban.Remaining > settled[key] {
			missing = append(missing, ban)
		}
	}
	return missing, superseded
}

// copyAutoBans readies the misplaced bans for this policy, and leaves the other one its records.
func (d *Datapath) copyAutoBans(other *Datapath) error {
	missing, _ := d.misplacedAutoBans(other)
	return d.state.RestoreAutoBans(missing)
}

// moveAutoBans is copyAutoBans for when the other policy's programs no longer run. It leaves one record of each ban.
func (d *Datapath) moveAutoBans(other *Datapath) error {
	missing, superseded := d.misplacedAutoBans(other)
	return errors.Join(d.eraseAutoBans(superseded), d.state.RestoreAutoBans(missing))
}

// eraseAutoBans frees the slots of records, whichever policy they were made under, unless those have changed since.
func (d *Datapath) eraseAutoBans(records []autoBanRecord) error {
	if len(records) == 0 {
		return nil
	}
	defer d.state.autoBans.forget()
	return withView(d.maps[columnName(int(bpfobj.CColumnCOLUMN_AUTO_BANS))], func(slots []bpfobj.CSlot) {
		for _, record := range records {
			state := uint64(record.state)
			atomic.CompareAndSwapUint64(&slots[record.index].State, state, state&generationBit)
		}
	})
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
					cache.records = append(cache.records, autoBanRecord{bans[i], state, i})
				}
			}
		})
	})
	return cache.records, now
}

// RestoreAutoBans puts bans back into the kernel, or moves the ends of those that it has. Each takes the prefix
// around its offender, and the scope, that the policy now gives. It skips bans that no rule could hold, those of an
// unknown offender whose prefix the policy would narrow, and all of them while the policy only observes.
func (s *State) RestoreAutoBans(bans []AutoBan) error {
	now, err := s.clock.now()
	if err != nil || s.current.constants.Observe {
		return err
	}
	var requests []bpfobj.CSourceRequest
	for _, ban := range bans {
		rule := s.current.ruleToHold(ban)
		if rule == nil || !ban.Offender.IsValid() && s.SourceOf(ban).Bits() > ban.Source.Bits() {
			continue
		}
		request := sourceRequest(cmp.Or(ban.Offender, ban.Source.Addr()), rule.Slot)
		request.Since, request.Until = now.Coarse-uint64(ban.Age), now.Coarse+uint64(ban.Remaining)
		request.Level = uint8(min(max(ban.Level, 1), int(bpfobj.CAutoBanLayoutMAX_BAN_LEVEL)))
		requests = append(requests, request)
	}
	return ask(s.current, variant{function: bpfobj.CProgXdplimitBan}, requests...)
}

// SourceOf returns the prefix that the policy would give a ban, or the ban's own if no rule could hold it.
func (s *State) SourceOf(ban AutoBan) netip.Prefix {
	rule := s.current.ruleToHold(ban)
	if rule == nil {
		return ban.Source
	}
	return s.current.banKeyOf(cmp.Or(ban.Offender, ban.Source.Addr()), rule.Slot).source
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
// the start of each prefix, and every banned source that one overlaps. Their bans under earlier policies go too.
func (s *State) Forget(prefixes ...netip.Prefix) error {
	sources := make([]netip.Addr, len(prefixes))
	for i, prefix := range prefixes {
		sources[i] = prefix.Addr()
	}
	offenders, err := s.liftAutoBans(prefixes)
	if err != nil {
		return err
	}
	sources = slices.Concat(sources, offenders)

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

// liftAutoBans erases the bans that overlap the prefixes, and every other record of an offender inside either. It
// returns the offenders.
func (s *State) liftAutoBans(prefixes []netip.Prefix) (offenders []netip.Addr, err error) {
	records, _ := s.current.autoBanRecords()
	if len(records) == 0 {
		return nil, nil
	}
	var builder netipx.IPSetBuilder
	for _, prefix := range prefixes {
		builder.AddPrefix(prefix)
	}
	named, err := builder.IPSet()
	if err != nil {
		return nil, err
	}
	ranges := named.Ranges()
	for _, ban := range s.AutoBans() {
		if overlaps(ranges, netipx.RangeOfPrefix(ban.Source)) {
			builder.AddPrefix(ban.Source)
		}
	}
	freed, err := builder.IPSet()
	if err != nil {
		return nil, err
	}
	var lifted []autoBanRecord
	for _, record := range records {
		if freed.Contains(record.offender()) {
			lifted, offenders = append(lifted, record), append(offenders, record.offender())
		}
	}
	return offenders, s.current.eraseAutoBans(lifted)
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
