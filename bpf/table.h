// The set-associative table behind buckets, flows, bans and fragments.
//
// A key may live in either of two sets. A set is one cache line of four slots, and a slot is a tag, which is
// the key's hash, and one word of state. A lookup thus costs two cache misses at once, and no branch depends
// on what it reads. Nothing is ever deleted or locked: a newcomer takes the slot that knows least.
#pragma once

#include "hash.h"

enum table_layout {
	// Raise this when a hash or the meaning of a state word changes. The agent then starts such tables afresh.
	TABLE_FORMAT = 1,
	TABLE_WAYS = 4,
	// The low bits of a tag are not hash. Bit 0 is the slot's generation, and those above it name its owner.
	TAG_OWNER_SHIFT = 1,
	TAG_HASH_SHIFT = 14,
	// Tag and state cannot change together. So a new tenant flips this bit in its tag, and state counts only
	// once it has the same bit.
	GENERATION = 1,
};

#define NO_SLOT 0xffffffffU

// A slot's weight says how much is lost with it. It is zero for a free slot.
#define WEIGHT_BITS 59
#define WEIGHT_MAX  ((1ULL << WEIGHT_BITS) - 1)

struct slot {
	__u64 tag;
	__u64 state;
};

struct set {
	struct slot ways[TABLE_WAYS];
};

struct table {
	struct slot *slots;
	__u32 sets;
};

// One value that holds all slots, so that a table takes one map lookup however many slots are read.
#define TABLE_MAP                          \
	__uint(type, BPF_MAP_TYPE_ARRAY);  \
	__uint(map_flags, BPF_F_MMAPABLE); \
	__uint(max_entries, 1);            \
	__uint(key_size, sizeof(__u32));   \
	__uint(value_size, sizeof(struct set))

// Tags leave the top bit clear, for is_less.
static __always_inline __u64 tag_of(__u64 hash, __u32 owner)
{
	return hash_finish(hash) >> (TAG_HASH_SHIFT + 1) << TAG_HASH_SHIFT | owner << TAG_OWNER_SHIFT;
}

static __always_inline __u32 tag_owner(__u64 tag)
{
	return (tag & ((1 << TAG_HASH_SHIFT) - 1)) >> TAG_OWNER_SHIFT;
}

// The first slots of a tag's two sets. They follow from the tag alone, so a table can be resized without keys.
struct choice {
	__u64 first;
	__u64 second;
};

static __always_inline struct choice table_choice(struct table t, __u64 tag)
{
	return (struct choice){
		.first = opaque((__u64)(__u32)(tag >> 31) * t.sets >> 32) * TABLE_WAYS,
		.second = opaque((__u64)(__u32)(tag >> 8) * t.sets >> 32) * TABLE_WAYS,
	};
}

// The eight candidates take turns between the sets, so filling them in order keeps both equally loaded.
static __always_inline __u64 choice_slot(struct choice c, __u64 candidate)
{
	return c.first + (c.second - c.first) * opaque(candidate & 1) + (candidate >> 1);
}

static __always_inline struct slot *table_at(struct table t, __u32 index)
{
	__u64 checked = opaque(index);

	return checked < (__u64)t.sets * TABLE_WAYS ? t.slots + opaque(checked) : NULL;
}

static __always_inline __u64 has_tag(const struct slot *slot, __u64 tag)
{
	return is_less(READ_ONCE(slot->tag) ^ tag, GENERATION + 1);
}

// Returns the index of the tag's slot, or NO_SLOT.
static __always_inline __u32 table_find(struct table t, __u64 tag)
{
	struct choice c = table_choice(t, tag);
	const struct slot *first = t.slots + c.first, *second = t.slots + c.second;
	__u64 matches = 0;

#pragma unroll
	for (int way = TABLE_WAYS - 1; way >= 0; way--) {
		matches = opaque(2 * matches + has_tag(&second[way], tag));
		matches = opaque(2 * matches + has_tag(&first[way], tag));
	}
	return matches ? choice_slot(c, lowest_bit(matches)) : NO_SLOT;
}

static __always_inline bool is_current(__u64 tag, __u64 state)
{
	return !((tag ^ state) & GENERATION);
}

// Changes a slot's state from the word that was read. It fails if another core came first.
static __always_inline bool slot_replace(struct slot *slot, __u64 seen, __u64 state)
{
	state = (state & ~(__u64)GENERATION) | (READ_ONCE(slot->tag) & GENERATION);
	return constants.dry_run || __sync_val_compare_and_swap(&slot->state, seen, state) == seen;
}

typedef __u64 weigh_fn(__u64 tag, __u64 state, const void *context);

// What a claim returns, beside the number of the candidate that it got.
enum claim {
	CLAIM_CANDIDATE = 2 * TABLE_WAYS - 1,
	CLAIM_EVICTED = 1 << 3, // a tenant that still had weight
	CLAIM_NO_ROOM = 1 << 4,
	CLAIM_RACED = 1 << 5, // another core got in the way
};

// A slot that weighs this little holds nothing that is in force.
#define WEIGHT_TRIFLING 1

// Gives the tag the lightest of its candidates, if that weighs less than `below`. The caller must then write the
// slot's state: until that, it cannot be evicted.
static __always_inline __u32 sets_claim(struct set *first, struct set *second, __u64 tag, __u64 below, weigh_fn weigh,
					const void *context)
{
	__u64 lightest = (WEIGHT_MAX + 1) << 3;

	if (!first || !second || constants.dry_run)
		return CLAIM_NO_ROOM;

#pragma unroll
	for (int i = 0; i < 2 * TABLE_WAYS; i++) {
		const struct slot *slot = &(i & 1 ? second : first)->ways[i >> 1];
		__u64 held = READ_ONCE(slot->tag), state = READ_ONCE(slot->state);

		if (unlikely((held ^ tag) <= GENERATION)) // another core has the same newcomer
			return i;
		lightest = opaque(
			smaller(lightest,
				(likely(is_current(held, state)) ? weigh(held, state, context) : WEIGHT_MAX) << 3 | i));
	}
	if (lightest >> 3 >= below)
		return CLAIM_NO_ROOM;

	struct slot *slot = &(lightest & 1 ? second : first)->ways[opaque(lightest >> 1) % TABLE_WAYS];
	__u64 held = READ_ONCE(slot->tag), state = READ_ONCE(slot->state);

	if ((held ^ tag) <= GENERATION)
		return lightest & CLAIM_CANDIDATE;
	if (!is_current(held, state) || weigh(held, state, context) > lightest >> 3 ||
	    __sync_val_compare_and_swap(&slot->tag, held, tag | (~state & GENERATION)) != held)
		return CLAIM_RACED;
	return (lightest & CLAIM_CANDIDATE) | is_less(WEIGHT_TRIFLING, lightest >> 3) * CLAIM_EVICTED;
}

static __always_inline struct set *table_set(struct table t, __u64 first_slot)
{
	return (struct set *)(t.slots + first_slot);
}

// The slot that a claim got, or NO_SLOT.
static __always_inline __u32 claimed_slot(struct choice c, __u32 claim)
{
	return claim & (CLAIM_NO_ROOM | CLAIM_RACED) ? NO_SLOT : choice_slot(c, claim & CLAIM_CANDIDATE);
}
