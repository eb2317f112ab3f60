// Charges one packet to one limit: finds the key's slot, and hands it to the limit's algorithm.
#pragma once

#include "counters.h"
#include "horizons.h"
#include "proven.h"
#include "windows.h"

// The share of a ceiling's burst that only proven sources may spend.
#define RESERVE_SHIFT 2

static __always_inline __u64 limit_tag(const struct limit *limit, const struct packet *p)
{
	const union address *address = &p->tuple.remote;

	if (CONSTANT(other_keys) && limit->key == KEY_FLOW)
		return tag_of(hash_tuple(&p->tuple) + limit->salt, limit->id);
	if (CONSTANT(other_keys) && limit->key == KEY_LOCAL)
		address = &p->tuple.local;
	return tag_of(hash_prefix(address, limit->masks, p->tuple.ipv6) + limit->salt, limit->id);
}

static __always_inline bool is_ceiling(const struct limit *limit)
{
	return CONSTANT(other_keys) && limit->key == KEY_NONE;
}

// Most of those who send a SYN have no connection yet, and a flood has none at all.
PINNED(__u64, seat_horizons);

static __always_inline bool is_seated(const struct limit *limit)
{
	return CONSTANT(concurrent) && limit->counts == COUNTED_CONCURRENT;
}

static __always_inline bool holds_no_seat(const struct packet *p, const struct limit *limit)
{
	return is_seated(limit) && !is_ceiling(limit) && !CONSTANT(dry_run) &&
	       !may_have_entry(&seat_horizons, limit_tag(limit, p), p->now);
}

struct scales {
	struct gauge gauge; // of the newcomer's limit, which most of its neighbours share
	__u64 now;
	__u32 id;
};

// The weight of another limit's bucket. Its clock is read at the coarse time, which is close enough.
__global int foreign_bucket_weight(__u32 id, __u64 state, __u64 now, __u64 *weight)
{
	const struct pacer *pacer = pacer_of(id);

	if (pacer && weight)
		*weight = bucket_weight(state, bucket_gauge(pace_of(pacer, now), now));
	return 0;
}

static __always_inline __u64 weigh_bucket(__u64 tag, __u64 state, const void *context)
{
	const struct scales *scales = context;
	__u64 weight = 0;

	if (likely(tag_owner(tag) == scales->id))
		return bucket_weight(state, scales->gauge);
	if (tag)
		foreign_bucket_weight(tag_owner(tag), state, scales->now, &weight);
	return weight;
}

// A newcomer never takes the slot of a source that is being refused.
__global __u32 bucket_sets_claim(struct set *first, struct set *second, __u64 tag, __u64 clock, __u64 now)
{
	const struct pacer *pacer = pacer_of(tag_owner(tag));

	if (!pacer)
		return CLAIM_NO_ROOM;

	struct scales scales = { { clock, pace_of(pacer, now)->size }, now, tag_owner(tag) };
	__u32 claim = sets_claim(first, second, tag, WEIGHT_REFUSED, weigh_bucket, &scales);

	if (claim & CLAIM_EVICTED)
		count_incident(INCIDENT_SOURCE_EVICTED);
	return claim;
}

static __always_inline struct slot *window_claim(struct table t, __u32 column, __u64 tag, __u64 now)
{
	struct claimed claimed = timed_claim(t, tag, rank_weight(WINDOW_RANK_REFUSED), now);

	if (claimed.evicted && claimed.slot) {
		// A flood evicts so often that a stamp would now and then pass for the newcomer's.
		struct quarters *quarters = column_extra(column, table_index(t, claimed.slot));

		if (quarters)
			*quarters = (struct quarters){};
		count_incident(INCIDENT_SOURCE_EVICTED);
	}
	return claimed.slot;
}

static __always_inline void trace_level(const struct packet *p, __s64 level)
{
	if (CONSTANT(dry_run)) {
		__u32 index = opaque(p->decision.limit) % MAX_LIMITS;

		trace.metered |= 1 << index;
		trace.levels[index] = level;
	}
}

// What a ceiling must hold to admit this packet. It keeps a reserve only while somebody could use it.
static __always_inline __s64 ceiling_need(const struct packet *p, const struct slot *slot, struct gauge g, __s64 need)
{
	__s64 with_reserve = need + (g.size >> RESERVE_SHIFT);

	if (!CONSTANT(ceilings) || with_reserve > g.size || p->now >= READ_ONCE(shared.proven_until))
		return need;

	__s64 tokens = bucket_level(slot, READ_ONCE(slot->state), g);

	return tokens >= need && tokens < with_reserve && !is_proven(p) ? with_reserve : need;
}

static __always_inline bool meter_bucket(struct packet *p, const struct limit *limit, __s64 amount, enum charge how)
{
	struct pacer *pacer = pacer_of(limit->id);

	if (!pacer)
		return true;

	const struct pace *pace = pace_of(pacer, p->now);

	p->cut = pace->cut;

	struct gauge g = bucket_gauge(pace, time_for(pace, p, p->now));
	__s64 cost = amount << (limit->counts == COUNTED_BYTES ? BYTE_SHIFT : TOKEN_SHIFT);
	// A packet that is larger than the bucket would never pass. It passes a full one, and leaves it in debt.
	__s64 need = cost < g.size ? cost : g.size;
	struct slot *slot = &pacer->ceiling;

	if (is_ceiling(limit)) {
		need = ceiling_need(p, slot, g, need);
	} else {
		struct table t = column_open(limit->column);
		__u64 tag = limit_tag(limit, p);

		if (!t.slots)
			return true;

		slot = table_find(t, tag);
		if (!slot) {
			trace_level(p, g.size);
			if (how == CHARGE_PEEK || amount < 0)
				return true;
			p->newcomer = true;
			slot = table_claim(t, tag, bucket_sets_claim, g.clock, p->now).slot;
		}
		if (!slot) {
			p->no_room = true;
			return true;
		}
	}
	if (CONSTANT(dry_run))
		trace_level(p, bucket_level(slot, READ_ONCE(slot->state), g));
	return bucket_charge(slot, g, cost, need, how);
}

// `at` is the packet's time, or for a connection that gives up its seat, the time that it took it.
__global bool meter_window(struct packet *p, const struct limit *limit, __s64 amount, enum charge how, __u64 at)
{
	struct pacer *pacer = limit ? pacer_of(limit->id) : NULL;

	if (!CONSTANT(windows) || !p || !pacer)
		return true;

	const struct pace *pace = pace_of(pacer, p->now);
	struct quarters *quarters = &pacer->ceiling_quarters;
	struct slot *slot = &pacer->ceiling;
	__u64 tag = 0;

	if (!is_ceiling(limit)) {
		struct table t = column_open(limit->column);

		if (!t.slots)
			return true;
		tag = limit_tag(limit, p);
		slot = table_find(t, tag);
		if (!slot) {
			trace_level(p, pace->size);
			if (how != CHARGE_FORCE && amount > pace->size)
				return false;
			if (how == CHARGE_PEEK || amount < 0)
				return true;
			p->newcomer = true;
			slot = window_claim(t, limit->column, tag, p->now);
		}
		quarters = slot ? column_extra(limit->column, table_index(t, slot)) : NULL;
		if (!slot || !quarters) {
			p->no_room = true;
			return true;
		}
		// If this fails, a SYN too many may pass. Its handshake is still refused.
		if (is_seated(limit) && how != CHARGE_PEEK && amount > 0)
			horizon_reach(&seat_horizons, tag, p->now + pace->span);
	}

	bool bytes = limit->counts == COUNTED_BYTES;
	struct window w = window_open(quarters, tag, window_clock(pace, p, at), bytes);
	__u64 used = window_sum(w);
	bool fits = window_charge(w, used, pace->size, amount, how);

	trace_level(p, pace->size - used);
	p->cut = pace->cut;
	if (!fits)
		window_note_refusal(slot, p->now, pace->span);
	else if (how != CHARGE_PEEK && amount > 0)
		window_note_use(slot, used + amount, pace->size, p->now, pace->span);
	return fits;
}

__global bool meter_bucket_outlined(struct packet *p, const struct limit *limit, __s64 amount, enum charge how)
{
	return !p || !limit || meter_bucket(p, limit, amount, how);
}

typedef bool bucket_fn(struct packet *p, const struct limit *limit, __s64 amount, enum charge how);

// How much of the limit the packet takes.
static __always_inline __s64 amount_of(const struct packet *p, const struct limit *limit)
{
	if (likely(limit->counts & (COUNTED_CONNECTIONS | COUNTED_CONCURRENT)))
		return 1;
	return limit->counts == COUNTED_BYTES ? p->bytes : p->segments;
}

// Says whether the limit has room for the amount. A negative one is given back.
static __always_inline bool meter(struct packet *p, const struct limit *limit, __s64 amount, enum charge how,
				  bucket_fn bucket)
{
	// A seat is taken only once the handshake is known to be let through.
	if (CONSTANT(dry_run) || is_seated(limit))
		how = CHARGE_PEEK;
	if (CONSTANT(windows) && limit->window)
		return meter_window(p, limit, amount, how, p->now);
	return bucket(p, limit, amount, how);
}

static __always_inline bool meter_builtin(struct packet *p, enum builtin_limit which, enum charge how)
{
	return meter_bucket_outlined(p, &policy.rules[NO_RULE].limits[which], 1, CONSTANT(dry_run) ? CHARGE_PEEK : how);
}
