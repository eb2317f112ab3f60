// Which lists hold an address: one lookup in the table that maps/addrtable compiles.
//
// Each family has an array of sorted, disjoint ranges, and each range has a class, which stands
// for the combination of lists that hold it. A lookup finds the first range that ends at or after
// the address, and checks that it does not start after it.
//
// A directory says where to look. It cuts the stretch of addresses in which its ranges end into
// equal slots, about one for each range, and has one more slot on each side for all that lies
// outside. A slot names a few ranges to search or, where ranges crowd, a finer directory:
//
//	directory --> slot --> [directory --> slot -->] ranges
//
// Directories are few and stay in the cache, so a lookup usually misses it twice: at the slot and
// at the ranges. They nest only so deep; what is still crowded then is left to the binary search.
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "address.h"

// A slot is `index << ADDRESS_STEP_BITS | steps`: the answer is among the 2^steps ranges from that
// index on. If steps is ADDRESS_NESTED, the index is that of a directory.
#define ADDRESS_STEP_BITS 5
#define ADDRESS_NESTED ((1 << ADDRESS_STEP_BITS) - 1)

// An address as a number. An IPv4 address is in lo.
struct address_key {
	__u64 hi, lo;
};

struct address_directory {
	__u64 hi; // with cuts_lo, the upper half of the addresses that it cuts
	__u64 base; // where the first inner slot starts, in the half that it cuts
	__u32 first_slot;
	__u32 inner_slots;
	__u32 shift; // an inner slot is 2^shift wide
	__u32 cuts_lo;
};

// Two to an element, because the kernel spaces an array's elements by at least eight bytes.
struct address_slot_pair {
	__u32 slots[2];
};

// A longer run of addresses takes several of these. That halves the size of a list of hosts.
struct address_range4 {
	__u32 last;
	__u16 span; // last - first
	__u16 class;
};

struct address_range6 {
	struct address_key last, first;
	__u64 class;
};

// The most that any lookup in a family needs. The verifier follows each loop only that far.
struct address_bounds {
	__u32 depth; // directories; 0 compiles an empty family out
	__u32 steps; // of the binary search
};

volatile const struct address_bounds address_bounds4, address_bounds6;

#define ADDRESS_ARRAY(name, element)                \
	struct {                                    \
		__uint(type, BPF_MAP_TYPE_ARRAY);   \
		__uint(map_flags, BPF_F_MMAPABLE);  \
		__uint(max_entries, 1);             \
		__type(key, __u32);                 \
		__type(value, element);             \
	} name SEC(".maps")

ADDRESS_ARRAY(address_dirs, struct address_directory); // 0 and 1 are the roots of IPv4 and IPv6
ADDRESS_ARRAY(address_slots, struct address_slot_pair);
ADDRESS_ARRAY(address_ranges4, struct address_range4);
ADDRESS_ARRAY(address_ranges6, struct address_range6);

static __always_inline void *address_element(void *array, __u32 index)
{
	return bpf_map_lookup_elem(array, &index);
}

// The top bit of a difference, hidden from the compiler, which would turn it back into a branch.
// BPF has no conditional move, and no CPU can predict the turns of a binary search.
static __always_inline __u64 address_borrow(__u64 difference)
{
	barrier_var(difference);
	return difference >> 63;
}

// 1 if a < b, else 0: the borrow out of a 128-bit subtraction.
static __always_inline __u64 address_less(struct address_key a, struct address_key b)
{
	__u64 borrow = address_borrow((~a.lo & b.lo) | (~(a.lo ^ b.lo) & (a.lo - b.lo)));

	return address_borrow((~a.hi & b.hi) | (~(a.hi ^ b.hi) & (a.hi - b.hi - borrow)));
}

// Which of a directory's slots the key falls in.
static __always_inline __u32 address_place(const struct address_directory *dir,
					   struct address_key key, bool ipv6)
{
	__u64 half = key.lo;

	if (ipv6 && !dir->cuts_lo)
		half = key.hi;
	else if (ipv6 && key.hi != dir->hi)
		half = key.hi < dir->hi ? 0 : ~0ULL;
	if (half < dir->base)
		return 0;

	__u64 inner = (half - dir->base) >> dir->shift;

	return (inner < dir->inner_slots ? inner : dir->inner_slots) + 1;
}

// Follows the directories down to the slot that names the key's ranges.
static __always_inline __u32 address_slot(struct address_key key, bool ipv6, __u32 depth)
{
	__u32 slot = ipv6 << ADDRESS_STEP_BITS | ADDRESS_NESTED;

	for (; depth && (slot & ADDRESS_NESTED) == ADDRESS_NESTED; depth--) {
		const struct address_directory *dir =
			address_element(&address_dirs, slot >> ADDRESS_STEP_BITS);
		if (!dir)
			break;

		__u32 index = dir->first_slot + address_place(dir, key, ipv6);
		const struct address_slot_pair *pair = address_element(&address_slots, index / 2);
		if (!pair)
			break;
		slot = pair->slots[index % 2];
	}
	return slot;
}

// 1 if there is a range at the index and it ends before the key, else 0.
static __always_inline __u32 address_ends_before(__u32 index, struct address_key key, bool ipv6)
{
	if (ipv6) {
		const struct address_range6 *range = address_element(&address_ranges6, index);

		return range ? address_less(range->last, key) : 0;
	}

	const struct address_range4 *range = address_element(&address_ranges4, index);

	return range ? address_borrow(range->last - key.lo) : 0;
}

// The index of the first range that ends at or after the key; past the array if there is none.
static __always_inline __u32 address_search(struct address_key key, bool ipv6,
					    const volatile struct address_bounds *bounds)
{
	__u32 slot = address_slot(key, ipv6, bounds->depth);
	__u32 index = slot >> ADDRESS_STEP_BITS;
	__u32 stride = 1U << (slot & ADDRESS_NESTED);

	for (__u32 steps = bounds->steps; steps && (stride /= 2); steps--)
		index += stride * address_ends_before(index + stride - 1, key, ipv6);
	return index;
}

static __always_inline __u32 address_class4(const union address *addr)
{
	struct address_key key = { .lo = bpf_ntohl(addr->words[3]) };
	const struct address_range4 *range =
		address_element(&address_ranges4, address_search(key, false, &address_bounds4));

	return range && range->last - key.lo <= range->span ? range->class : 0;
}

static __always_inline __u32 address_class6(const union address *addr)
{
	struct address_key key = { bpf_be64_to_cpu(addr->halves[0]),
				   bpf_be64_to_cpu(addr->halves[1]) };
	const struct address_range6 *range =
		address_element(&address_ranges6, address_search(key, true, &address_bounds6));

	return range && !address_less(key, range->first) ? range->class : 0;
}

// The class of an address, which is 0 if no list holds it.
static __always_inline __u32 address_class(const union address *addr, bool ipv6)
{
	if (ipv6)
		return address_bounds6.depth ? address_class6(addr) : 0;
	return address_bounds4.depth ? address_class4(addr) : 0;
}
