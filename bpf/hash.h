// Keyed hashes of addresses and tuples.
//
// A key's 32-bit words are added to secret seeds and multiplied in pairs. That family is universal, so nobody
// can make two keys collide without knowing the seeds, and its multiplications do not wait for each other.
#pragma once

#include "packet.h"

#define hash_pair(a, b, pair) (((a) + CONSTANT(seeds[2 * (pair)])) * ((b) + CONSTANT(seeds[2 * (pair) + 1])))

// The words of an IPv4 address that are always the same are left out.
static __always_inline __u64 hash_prefix(const union address *address, const union address masks[2], bool ipv6)
{
	const __be32 *a = address->words, *mask = masks[1].words;

	if (!ipv6)
		return (a[3] & masks[0].words[3]) * (CONSTANT(seeds[4]) | 1);
	return hash_pair(a[0] & mask[0], a[1] & mask[1], 0) + hash_pair(a[2] & mask[2], a[3] & mask[3], 1);
}

// Both addresses of a tuple, and two more words.
static __always_inline __u64 hash_between(const struct tuple *t, __u32 a, __u32 b)
{
	const __be32 *remote = t->remote.words, *local = t->local.words;
	__u64 sum = hash_pair(remote[3], local[3], 0) + hash_pair(a, b, 1);

	if (t->ipv6)
		sum += hash_pair(remote[0], local[0], 2) + hash_pair(remote[1], local[1], 3) +
		       hash_pair(remote[2], local[2], 4);
	return sum;
}

static __always_inline __u64 hash_tuple(const struct tuple *t)
{
	return hash_between(t, (__u32)t->remote_port << 16 | t->local_port, t->protocol);
}
