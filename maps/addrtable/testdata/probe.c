// Programs that test and time the address table. They read the source of an Ethernet frame.
#include <linux/if_ether.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "addresses.h"

// Prefixes as the kernel would hold them, to compare with.
struct trie_key {
	__u32 bits;
	__u32 words[4];
};

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1 << 24);
	__type(key, struct trie_key);
	__type(value, __u32);
} trie SEC(".maps");

// The sources that `vary` goes through, and the program that it hands each frame to.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, union address);
} sources SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} subject SEC(".maps");

__u32 turn;

struct frame {
	struct ethhdr eth;
	union {
		struct iphdr v4;
		struct ipv6hdr v6;
	};
} __attribute__((packed, aligned(2)));

static __always_inline struct frame *frame_of(struct xdp_md *ctx)
{
	struct frame *frame = (void *)(long)ctx->data;

	return (void *)(frame + 1) <= (void *)(long)ctx->data_end ? frame : NULL;
}

static __always_inline bool is_ipv6(const struct frame *frame)
{
	return frame->eth.h_proto == bpf_htons(ETH_P_IPV6);
}

// The source as words, which the compiler would otherwise move two bytes at a time.
static __always_inline __be32 *source_of(struct frame *frame, bool ipv6)
{
	return (void *)frame + ETH_HLEN + (ipv6 ? offsetof(struct ipv6hdr, saddr) : offsetof(struct iphdr, saddr));
}

// Returns the class of the source.
SEC("xdp")
int classify(struct xdp_md *ctx)
{
	struct frame *frame = frame_of(ctx);
	if (!frame)
		return -1;

	bool ipv6 = is_ipv6(frame);
	union address addr = { .words[2] = bpf_htonl(0xffff) };

	if (ipv6)
		addr = *(union address *)source_of(frame, true);
	else
		addr.words[3] = *source_of(frame, false);
	return address_class(&addr, ipv6);
}

// Drops the frame if the trie holds its source, and passes it otherwise.
SEC("xdp")
int search_trie(struct xdp_md *ctx)
{
	struct frame *frame = frame_of(ctx);
	if (!frame)
		return -1;

	struct trie_key key = { .bits = is_ipv6(frame) ? 128 : 32 };

	if (is_ipv6(frame))
		__builtin_memcpy(key.words, source_of(frame, true), sizeof(key.words));
	else
		key.words[0] = *source_of(frame, false);
	return bpf_map_lookup_elem(&trie, &key) ? XDP_DROP : XDP_PASS;
}

// Does nothing, to time `vary` and the test run by themselves.
SEC("xdp")
int idle(struct xdp_md *ctx)
{
	return XDP_PASS;
}

volatile const __u32 source_count = 1;

// Gives the frame the next source and hands it to the subject.
SEC("xdp")
int vary(struct xdp_md *ctx)
{
	const union address *source = array_at(&sources, turn++ % source_count);
	struct frame *frame = frame_of(ctx);
	if (!source || !frame)
		return -1;

	if (is_ipv6(frame))
		*(union address *)source_of(frame, true) = *source;
	else
		*source_of(frame, false) = source->words[3];
	bpf_tail_call(ctx, &subject, 0);
	return -1;
}

char _license[] SEC("license") = "Dual MIT/GPL";
