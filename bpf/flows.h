// The flow table, keyed by five-tuple and shared by both directions.
//
// An inbound SYN does not touch it: the host's answer makes the entry. So a refused flood costs no slots, and
// what a forger can make the host record never evicts an established or host-opened flow.
#pragma once

#include "clock.h"
#include "counters.h"
#include "horizons.h"
#include "timed.h"

// In the low bits of a flow's note.
enum flow_phase {
	FLOW_CLOSED,
	FLOW_DATAGRAMS,	  // of any protocol but TCP
	FLOW_REFUSED,	  // datagrams that only `mode: observe` let in
	FLOW_REHEARSED,	  // datagrams that an observed limit would have kept out
	FLOW_ONE_SIDED,	  // the peer's SYN passed, and no answer was seen
	FLOW_HALF_OPEN,	  // the host's SYN or SYN-ACK awaits its acknowledgement
	FLOW_UNCONFIRMED, // so does a segment of a connection that we did not know
	FLOW_ESTABLISHED,
};

enum flow_note {
	FLOW_PHASE = 7,
	FLOW_OUTBOUND = 1 << 3,	 // the host opened it
	FLOW_DESCRIBED = 1 << 4, // its detail is its own
	FLOW_ABUSIVE = 1 << 5,	 // it went over its limits, so an automatic ban does not spare it
};

enum flow_rank {
	RANK_CLOSED,
	RANK_UNPROVEN,
	RANK_ACTIVE, // could be forged, but has lasted
	RANK_PROVEN,
};

// A handshake outlives both the kernel's retransmissions and its SYN cookies.
#define HANDSHAKE_LIFETIME	(2 * MINUTE)
#define CROWDED_FOR		(2 * MINUTE)
#define CLOSED_LIFETIME		MINUTE
#define OUTBOUND_TCP_LIFETIME	(5 * 24 * HOUR)
#define OUTBOUND_OTHER_LIFETIME (5 * MINUTE)

// Lifetimes are this much longer than asked, so that a busy flow's slot is written only so often.
#define REFRESH_INTERVAL (250 * MILLISECOND)

// One cache line beside each slot, written only for flows that the host takes part in, or that last.
struct flow_detail {
	struct tuple tuple;
	__u32 opened;	 // in seconds
	__u32 host_next; // the sequence numbers that each side will send next
	__u32 peer_next;
	// Until the flow is established, the lowest acknowledgement that proves the peer. From then on, the quarter
	// of `idle` in which it took its seat.
	__u32 since;
	__u32 seating; // the rule's, when it took its seat; zero if it has none
	__u16 rule;
	bool host_fin;
	bool peer_fin;
};

PINNED(struct set, flows);
PINNED(__u64, flow_horizons);

ARRAY(flow_details, struct flow_detail);

static __always_inline struct table flow_table(void)
{
	return (struct table){ unbounded(&flows), CONSTANT(flow_sets) };
}

static __always_inline __u64 flow_tag(const struct packet *p)
{
	return tag_of(hash_tuple(&p->tuple), 0);
}

static __always_inline enum flow_phase flow_phase(const struct packet *p)
{
	return timed_note(p->flow_state) & FLOW_PHASE;
}

static __always_inline bool flow_is(const struct packet *p, enum flow_note note)
{
	return timed_note(p->flow_state) & note;
}

// Sets the packet's flow, if it has one. Otherwise its state stays zero.
static __always_inline void flow_find(struct packet *p)
{
	struct table t = flow_table();
	__u64 tag = flow_tag(p);
	const struct slot *slot = may_have_entry(&flow_horizons, tag, p->now) ? table_find(t, tag) : NULL;

	if (slot) {
		p->flow = table_index(t, slot);
		p->flow_state = timed_live(slot, READ_ONCE(slot->state), p->now);
	}
}

__global int flow_lookup(struct packet *p)
{
	if (p) {
		p->flow_state = 0;
		flow_find(p);
	}
	return 0;
}

static __always_inline struct slot *flow_slot(const struct packet *p)
{
	return table_at(flow_table(), p->flow);
}

static __always_inline bool flow_may_last(const struct slot *slot, __u64 state)
{
	return CONSTANT(dry_run) || horizon_reach(&flow_horizons, READ_ONCE(slot->tag), timed_expiry(state));
}

// Changes the packet's flow, unless another core has done so since it was read.
static __always_inline bool flow_change(struct packet *p, enum flow_rank rank, __u64 expires, __u32 note)
{
	struct slot *slot = flow_slot(p);
	__u64 state = timed(rank, expires, note & TIMED_NOTE_MAX) | (p->flow_state & GENERATION);

	if (!slot || !flow_may_last(slot, state) || !slot_replace(slot, p->flow_state, state))
		return false;
	p->flow_state = state;
	return true;
}

static __always_inline void flow_change_note(struct packet *p, __u32 note)
{
	flow_change(p, timed_rank(p->flow_state), timed_expiry(p->flow_state), note);
}

static __always_inline __u32 with_phase(const struct packet *p, enum flow_phase phase)
{
	return (timed_note(p->flow_state) & ~FLOW_PHASE) | phase;
}

static __always_inline bool flow_is_fresh(const struct packet *p, __u64 lifetime)
{
	return timed_expiry(p->flow_state) - (p->now + lifetime) <= 2 * REFRESH_INTERVAL;
}

static __always_inline void flow_refresh(struct packet *p, enum flow_rank rank, __u64 lifetime)
{
	if (!flow_is_fresh(p, lifetime))
		flow_change(p, rank, p->now + lifetime + REFRESH_INTERVAL, timed_note(p->flow_state));
}

// Starts the flow's detail afresh, and returns it.
static __always_inline struct flow_detail *flow_describe(const struct packet *p)
{
	struct flow_detail *detail = array_at(&flow_details, p->flow);

	if (detail)
		*detail =
			(struct flow_detail){ .tuple = p->tuple, .opened = p->now / SECOND, .rule = p->decision.rule };
	return detail;
}

// Records a new flow for the packet, in place of any that it had. Only a proven one may evict another.
__global bool flow_open(struct packet *p, enum flow_rank rank, __u64 lifetime, __u32 note)
{
	struct table t = flow_table();

	if (!p)
		return false;

	__u64 now = p->now, below = rank == RANK_PROVEN ? WEIGHT_MAX : rank_weight(RANK_PROVEN);
	struct claimed claimed = timed_claim(t, flow_tag(p), below, now);
	struct slot *slot = claimed.slot;

	if (claimed.evicted)
		count_incident(INCIDENT_FLOW_EVICTED);
	if (claimed.evicted || !slot)
		extend_deadline(&shared.crowded_until, now + CROWDED_FOR);
	if (!slot) {
		p->no_room = true;
		return false;
	}
	p->flow = table_index(t, slot);

	__u64 state = timed(rank, now + lifetime + REFRESH_INTERVAL, note & TIMED_NOTE_MAX);

	timed_set(slot, flow_may_last(slot, state) ? state : 0);
	p->flow_state = READ_ONCE(slot->state);
	return true;
}
