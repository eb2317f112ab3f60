// The operator's bans and timed allowances, by address or prefix. Only the agent writes them.
//
// They are exact keys in a hash map, tried for each prefix length in use. A bit filter in front spares nearly
// all other sources the map.
#pragma once

#include "rules.h"

enum override_layout {
	OVERRIDE_FILTER_BITS = 23, // of an index
};

struct override_key {
	union address prefix;
	__u64 length; // of 128 bits, for IPv4 too
};

struct override {
	__u64 ban_until;
	__u64 allow_until;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1);
	__type(key, struct override_key);
	__type(value, struct override);
} overrides SEC(".maps");

ARRAY(override_filter, __u64);

enum standing {
	STANDING_BANNED = 1 << 0,
	STANDING_ALLOWED = 1 << 1,
};

// The agent computes the same bit. A collision costs only a lookup, so this hash needs no secret.
static __always_inline bool override_may_exist(const struct override_key *key)
{
	__u64 sum = key->prefix.halves[0] * 0xbf58476d1ce4e5b9ULL + key->prefix.halves[1] + key->length;
	__u64 bit = opaque(hash_finish(sum)) >> (64 - OVERRIDE_FILTER_BITS);
	const __u64 *word = array_at(&override_filter, bit / 64);

	return word && READ_ONCE(*word) >> bit % 64 & 1;
}

static __always_inline const struct lengths *override_lengths(const struct packet *p)
{
	return &shared.override_lengths[opaque(p->tuple.ipv6) & 1];
}

static __always_inline __u32 standing_at_length(const struct packet *p, __u64 length)
{
	if (length >= PREFIX_LENGTHS)
		return 0;

	const union address *mask = &policy.prefix_masks[length], *source = &p->tuple.remote;
	struct override_key key = {
		.prefix.halves = { source->halves[0] & mask->halves[0], source->halves[1] & mask->halves[1] },
		.length = length,
	};
	const struct override *found = override_may_exist(&key) ? bpf_map_lookup_elem(&overrides, &key) : NULL;

	if (!found)
		return 0;
	return (p->now < found->ban_until ? STANDING_BANNED : 0) | (p->now < found->allow_until ? STANDING_ALLOWED : 0);
}

struct standing_search {
	const struct packet *p;
	__u32 standing;
};

static long standing_step(__u32 i, struct standing_search *search)
{
	__u64 checked = opaque(i);

	if (checked < PREFIX_LENGTHS)
		search->standing |=
			standing_at_length(search->p, READ_ONCE(override_lengths(search->p)->lengths[checked]) - 1ULL);
	return 0;
}

// Returns a set of enum standing.
__global __u32 standing_search(const struct packet *p)
{
	struct standing_search search = { p };

	if (!p)
		return 0;

	// Most hosts ban at one or two lengths, which need no calls.
	const struct lengths *in_use = override_lengths(p);
	__u32 count = READ_ONCE(in_use->count);

	if (count <= 2)
		return standing_at_length(p, READ_ONCE(in_use->lengths[0]) - 1ULL) |
		       standing_at_length(p, READ_ONCE(in_use->lengths[1]) - 1ULL);
	bpf_loop(count, standing_step, &search, 0);
	return search.standing;
}

static __always_inline __u32 standing_of(const struct packet *p)
{
	return READ_ONCE(override_lengths(p)->count) ? standing_search(p) : 0;
}
