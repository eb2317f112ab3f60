// Time, in nanoseconds since the epoch of the pinned state.
#pragma once

#include "settings.h"

enum clock_bounds {
	CLOCKS_APART = 100 * MILLISECOND, // well over the longest that the coarse clock stands still
};

// Moves once a tick. The verifier turns the helper into a plain load.
static __always_inline __u64 clock_coarse(void)
{
	if (CONSTANT(injected_clock))
		return READ_ONCE(shared.injected_now);
	return bpf_jiffies64() * CONSTANT(tick_ns) - CONSTANT(coarse_epoch);
}

// Exact, but dearer than all the rest of a refusal.
static __always_inline __u64 clock_fine(void)
{
	if (CONSTANT(injected_clock))
		return READ_ONCE(shared.injected_now);
	return bpf_ktime_get_ns() - CONSTANT(fine_epoch);
}

// Moves a deadline that all cores read, but at most once a second, so that it stays in their caches.
static __always_inline void extend_deadline(__u64 *deadline, __u64 until)
{
	if (READ_ONCE(*deadline) + SECOND < until)
		WRITE_ONCE(*deadline, until);
}
