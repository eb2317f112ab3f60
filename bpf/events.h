// Tells the agent about refusals and automatic bans. Refusals are sampled, so that a flood cannot flood it.
#pragma once

#include "counters.h"

// For each rule, on each core.
#define EVENT_INTERVAL (50 * MILLISECOND)
#define EVENT_BURST    50

enum event_kind : __u8 {
	EVENT_REFUSAL,
	EVENT_AUTO_BAN,
	EVENT_OBSERVED_BAN,
};

struct event {
	struct tuple tuple;
	__u64 time;
	__u64 skipped;	  // refusals of this rule and core that were left out since the last
	__u64 ban_length; // of a ban
	struct decision decision;
	enum event_kind kind;
};

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 256 << 10);
	__type(value, struct event);
} events SEC(".maps");

__global int event_send(const struct packet *p, enum event_kind kind, __u64 skipped, __u64 ban_length)
{
	if (!p)
		return 0;

	struct event *event = bpf_ringbuf_reserve(&events, sizeof(*event), 0);

	if (!event) {
		count_incident(INCIDENT_EVENT_LOST);
		return 0;
	}
	*event = (struct event){ p->tuple, p->now, skipped, ban_length, p->decision, kind };
	bpf_ringbuf_submit(event, 0);
	return 0;
}

static __always_inline void event_sample_refusal(struct rule_counters *counters, const struct packet *p)
{
	if (likely(counters->next_event > p->now + EVENT_BURST * EVENT_INTERVAL)) {
		counters->skipped_events++;
		return;
	}
	counters->next_event = (counters->next_event > p->now ? counters->next_event : p->now) + EVENT_INTERVAL;
	event_send(p, EVENT_REFUSAL, counters->skipped_events, 0);
	counters->skipped_events = 0;
}
