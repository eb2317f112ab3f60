// For each share of a table's tags, a time by which all their entries have ended.
//
// The horizons are small enough to stay in the cache. While a table is far from full, they answer most lookups of keys
// that it does not have, such as a flood's, without a miss in it. They need no clearing, and survive a resize.
#pragma once

#include "table.h"

enum horizon_layout {
	HORIZONS = 1 << 14,
};

#define HORIZON_TRIES 4
// They move in steps, so that a busy entry seldom writes one.
#define HORIZON_STEP (16 * SECOND)

static __always_inline __u64 *horizon_of(__u64 *horizons, __u64 tag)
{
	return (__u64 *)unbounded(horizons) + opaque(tag >> TAG_HASH_SHIFT) % HORIZONS;
}

static __always_inline bool may_have_entry(__u64 *horizons, __u64 tag, __u64 now)
{
	return now < READ_ONCE(*horizon_of(horizons, tag));
}

// Must succeed before an entry is given that end. It fails only if other cores keep moving the same horizon.
static __always_inline bool horizon_reach(__u64 *horizons, __u64 tag, __u64 until)
{
	__u64 *horizon = horizon_of(horizons, tag);

#pragma nounroll
	for (int try = 0; try < HORIZON_TRIES; try++) {
		__u64 seen = READ_ONCE(*horizon);

		if (likely(seen >= until) || __sync_val_compare_and_swap(horizon, seen, until + HORIZON_STEP) == seen)
			return true;
	}
	return false;
}
