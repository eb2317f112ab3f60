// Finds the flows that the table misses while it is blind to what the host sends.
#pragma once

#include "datagrams.h"
#include "tcp.h"

#define QUESTION_LIFETIME (10 * SECOND)

static __always_inline bool is_swapping(void)
{
	return READ_ONCE(shared.egress_blind) & BLIND_SWAPPING;
}

// Programs with different flow tables still share the askers, so during a swap the host's own flows are noted there
// too.
__global int question_remember(const struct packet *p)
{
	if (p && flow_is(p, FLOW_OUTBOUND))
		timed_put(asker_table(), flow_tag(p), timed(0, p->now + QUESTION_LIFETIME, 0), p->now);
	return 0;
}

__global bool answers_question(const struct packet *p)
{
	return p && timed_lookup(asker_table(), flow_tag(p), p->now);
}

static __always_inline struct bpf_sock *socket_of(void *ctx, const struct packet *p)
{
	struct bpf_sock_tuple key = {};
	__u32 size = sizeof(key.ipv4);

	if (p->tuple.ipv6) {
		size = sizeof(key.ipv6);
		__builtin_memcpy(key.ipv6.saddr, &p->tuple.remote, sizeof(key.ipv6.saddr));
		__builtin_memcpy(key.ipv6.daddr, &p->tuple.local, sizeof(key.ipv6.daddr));
		key.ipv6.sport = bpf_htons(p->tuple.remote_port);
		key.ipv6.dport = bpf_htons(p->tuple.local_port);
	} else {
		key.ipv4.saddr = p->tuple.remote.words[3];
		key.ipv4.daddr = p->tuple.local.words[3];
		key.ipv4.sport = bpf_htons(p->tuple.remote_port);
		key.ipv4.dport = bpf_htons(p->tuple.local_port);
	}
	if (is_tcp(p))
		return bpf_sk_lookup_tcp(ctx, &key, size, BPF_F_CURRENT_NETNS, 0);
	return p->tuple.protocol == IPPROTO_UDP ? bpf_sk_lookup_udp(ctx, &key, size, BPF_F_CURRENT_NETNS, 0) : NULL;
}

// Records the packet's flow if it answers a question of the host's, or if a socket is connected to its sender.
static __noinline void flow_recover(void *ctx, struct packet *p)
{
	bool asking = is_swapping() && answers_question(p);

	if (!asking) {
		struct bpf_sock *socket = socket_of(ctx, p);

		if (!socket)
			return;

		bool connected = socket->dst_port;

		asking = is_tcp(p) ? socket->state == BPF_TCP_SYN_SENT : !is_answer(p, connected);
		bpf_sk_release(socket);
		if (!connected)
			return;
	}
	flow_open(p, asking ? RANK_PROVEN : RANK_ACTIVE, HANDSHAKE_LIFETIME,
		  (is_tcp(p) ? FLOW_ONE_SIDED : FLOW_DATAGRAMS) | (asking ? FLOW_OUTBOUND : 0));
}
