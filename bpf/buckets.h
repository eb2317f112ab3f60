// Token buckets of one word each.
//
// The word is the reading of the limit's clock at which the bucket was empty, so its tokens are the clock's
// distance from there. Refilling takes no write, and neither does a steady stream of refusals.
#pragma once

#include "pace.h"

enum bucket_layout : __u64 {
	BUCKET_REFUSED = 2, // since it was last full
	BUCKET_FLAGS = BUCKET_REFUSED | GENERATION,
	// No bucket is deeper in debt. One that seems so has lain untouched while the clock wrapped.
	BUCKET_DEBT_BITS = 46,
};

#define BUCKET_DEEPEST_DEBT (1ULL << BUCKET_DEBT_BITS)

enum charge {
	CHARGE_PEEK,  // would it fit?
	CHARGE_SPEND, // spend it if it fits
	CHARGE_FORCE, // spend it regardless, or give back a negative cost
};

// One limit's clock and size at one moment.
struct gauge {
	__u64 clock;
	__s64 size;
};

static __always_inline struct gauge bucket_gauge(const struct pace *pace, __u64 now)
{
	return (struct gauge){ pace_read(pace, now) & ~BUCKET_FLAGS, pace->size };
}

static __always_inline __s64 bucket_tokens(__u64 state, struct gauge g)
{
	__s64 tokens = g.clock - (state & ~BUCKET_FLAGS);

	return (__u64)(g.size - tokens) < g.size + BUCKET_DEEPEST_DEBT ? tokens : g.size;
}

// Tokens owed, not time: a flood of newcomers owes one each, however slow the rate. And a source that
// was refused outweighs all that were not, even if its whole burst is one token.
#define WEIGHT_REFUSED (1ULL << (WEIGHT_BITS - 2))

static __always_inline __u64 bucket_weight(__u64 state, struct gauge g)
{
	__u64 owed = (__u64)(g.size - bucket_tokens(state, g)) >> 4;

	return owed | (state & BUCKET_REFUSED) * (WEIGHT_REFUSED / BUCKET_REFUSED) * is_less(0, owed);
}

static __always_inline __s64 bucket_level(const struct slot *slot, __u64 state, struct gauge g)
{
	return likely(is_current(READ_ONCE(slot->tag), state)) ? bucket_tokens(state, g) : g.size;
}

// Takes `cost` from a bucket that holds `need` or more. No core waits for another, or tries for long.
static __always_inline bool bucket_charge(struct slot *slot, struct gauge g, __s64 cost, __s64 need, enum charge how)
{
	__u64 state = READ_ONCE(slot->state);
	__s64 tokens = bucket_level(slot, state, g);

	if (tokens < need && how != CHARGE_FORCE) {
		if (unlikely(!(state & BUCKET_REFUSED)))
			slot_replace(slot, state, state | BUCKET_REFUSED);
		return false;
	}
	if (how == CHARGE_PEEK)
		return true;

	// A full bucket has lost what overflowed, so its word starts afresh. If that fails, another core has done it,
	// unless it was the slot's last tenant that wrote.
	if (tokens == g.size) {
		if (slot_replace(slot, state, g.clock - g.size + cost))
			return true;
		state = READ_ONCE(slot->state);
		if (bucket_level(slot, state, g) == g.size && slot_replace(slot, state, g.clock - g.size + cost))
			return true;
	}

	// Unlike a compare-and-swap, an addition cannot fail, however many cores share the bucket.
	if (bucket_tokens(__sync_fetch_and_add(&slot->state, cost), g) >= need || how == CHARGE_FORCE)
		return true;
	__sync_fetch_and_add(&slot->state, -cost);
	return false;
}
