// Flows of UDP, and of every other protocol that has no handshake.
#pragma once

#include "parse.h"
#include "seats.h"

// Until when each port counts as one that answers others.
ARRAY(served_ports, __u64);

#define SERVED_FOR (10 * MINUTE)

#define FIRST_EPHEMERAL_PORT 32768

// Who has lately asked something of which port, at whichever of the host's addresses. A server may answer from another.
enum asker_layout {
	ASKER_SETS = 8192,
};

PINNED(struct set, askers);

static __always_inline struct table asker_table(void)
{
	return (struct table){ unbounded(&askers), ASKER_SETS };
}

static __always_inline __u64 asker_tag(const struct packet *p)
{
	struct tuple anywhere = p->tuple;

	anywhere.local = (union address){};
	return tag_of(hash_tuple(&anywhere), 0);
}

__global int asker_remember(const struct packet *p, __u64 lifetime)
{
	if (p && p->tuple.protocol == IPPROTO_UDP && !flow_is(p, FLOW_OUTBOUND))
		timed_put(asker_table(), asker_tag(p), timed(0, p->now + lifetime, 0), p->now);
	return 0;
}

// A flow that lasts is worth keeping, and worth listing.
__global int datagram_refresh(struct packet *p, __u64 lifetime)
{
	if (!p)
		return 0;
	if (!flow_is(p, FLOW_DESCRIBED))
		flow_describe(p);
	asker_remember(p, lifetime);
	flow_change(p, flow_is(p, FLOW_OUTBOUND) ? RANK_PROVEN : RANK_ACTIVE, p->now + lifetime + REFRESH_INTERVAL,
		    timed_note(p->flow_state) | FLOW_DESCRIBED);
	return 0;
}

// Every delivered datagram is recorded, whatever let it in. Otherwise the answer to it would look like a
// question, and its sender's next packet like a reply.
static __always_inline void datagram_received(struct packet *p, const struct rule *rule)
{
	__u64 lifetime = flow_is(p, FLOW_OUTBOUND) ? OUTBOUND_OTHER_LIFETIME : rule->idle_other;
	enum flow_phase phase = FLOW_DATAGRAMS;

	if ((CONSTANT(observe) || CONSTANT(rehearsals)) && p->decision.verdict == VERDICT_WOULD_DROP)
		phase = p->rehearsed ? FLOW_REHEARSED : p->known ? FLOW_DATAGRAMS : FLOW_REFUSED;

	if (!p->flow_state) {
		flow_open(p, RANK_UNPROVEN, lifetime, phase);
		asker_remember(p, lifetime);
		return;
	}
	if (unlikely(flow_phase(p) != phase))
		flow_change_note(p, with_phase(p, phase));
	if (unlikely(!flow_is_fresh(p, lifetime)))
		datagram_refresh(p, lifetime);
}

// Whether an outgoing packet of no recorded flow must still be taken for an answer. `connected` is about its socket.
static __always_inline bool is_answer(const struct packet *p, bool connected)
{
	__u16 port = p->tuple.local_port;

	if (is_icmp(p))
		return !is_echo_request(p);
	// A rule on a wide range of ports also names those that the host's own resolver happens to get.
	if (port && any_rule_names_port(port) && !(connected && port >= FIRST_EPHEMERAL_PORT))
		return true;
	if (timed_lookup(asker_table(), asker_tag(p), p->now))
		return true;

	// A flood may have pushed the question out of the table.
	const __u64 *served = array_at(&served_ports, port);

	return p->now < READ_ONCE(shared.crowded_until) && served && p->now < READ_ONCE(*served);
}

static __always_inline void datagram_answered(struct packet *p)
{
	__u64 *served = array_at(&served_ports, p->tuple.local_port);

	if (served && !is_icmp(p))
		extend_deadline(served, p->now + SERVED_FOR);
	if (!flow_is(p, FLOW_DESCRIBED)) {
		p->decision.rule = rule_of_flow(p);
		flow_describe(p);
		flow_change_note(p, timed_note(p->flow_state) | FLOW_DESCRIBED);
	}

	const struct flow_detail *detail = array_at(&flow_details, p->flow);

	if (detail)
		flow_refresh(p, RANK_ACTIVE, rule_at(detail->rule)->idle_other);
}

static __always_inline void datagram_sent(struct packet *p, bool connected)
{
	if (flow_is(p, FLOW_OUTBOUND))
		flow_refresh(p, RANK_PROVEN, OUTBOUND_OTHER_LIFETIME);
	else if (p->flow_state)
		datagram_answered(p);
	else if (!is_answer(p, connected))
		flow_open_in_detail(p, RANK_PROVEN, OUTBOUND_OTHER_LIFETIME, FLOW_DATAGRAMS | FLOW_OUTBOUND);
}
