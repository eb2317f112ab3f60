// Keyed hashes of addresses and tuples.
//
// A key's 32-bit words are added to secret seeds and multiplied in pairs. That family is universal, so nobody
// can make two keys collide without knowing the seeds, and its multiplications do not wait for each other.
#pragma once

#include "packet.h"

#define hash_pair(a, b, pair) \
	(((__u32)(a) + CONSTANT(seeds[2 * (pair)])) * ((__u32)(b) + CONSTANT(seeds[2 * (pair) + 1])))
#define hash_half(half, pair)		 hash_pair(half, (half) >> 32, pair)
#define hash_halves(first, second, pair) (hash_half(first, pair) + hash_half(second, (pair) + 1))

static __always_inline __u64 hash_prefix(const union address *address, const union address *mask)
{
	return hash_halves(address->halves[0] & mask->halves[0], address->halves[1] & mask->halves[1], 0);
}

// Both addresses of a tuple, and two more words.
static __always_inline __u64 hash_between(const struct tuple *t, __u32 a, __u32 b)
{
	return hash_halves(t->remote.halves[0], t->remote.halves[1], 0) +
	       hash_halves(t->local.halves[0], t->local.halves[1], 2) + hash_pair(a, b, 4);
}

static __always_inline __u64 hash_tuple(const struct tuple *t)
{
	return hash_between(t, (__u32)t->remote_port << 16 | t->local_port, t->protocol);
}

// Breaks up the even spacing that a run of addresses would keep. The high bits are the good ones.
static __always_inline __u64 hash_finish(__u64 sum)
{
	return (sum ^ sum >> 32) * 0x9e3779b97f4a7c15ULL;
}
