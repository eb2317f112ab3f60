// Where replies leave unseen, the flow table misses what the host has sent. Its sockets still know.
#pragma once

#include "datagrams.h"
#include "tcp.h"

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
	bool asking = !is_tcp(p) && answers_question(p);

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
