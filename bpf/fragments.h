// Gives later fragments, which have no ports, the verdict and the rule of their first.
#pragma once

#include "limits.h"
#include "parse.h"

enum fragment_layout {
	FRAGMENT_SETS = 8192,
};

#define FRAGMENT_LIFETIME (5 * SECOND)

struct {
	TABLE_MAP;
} fragments SEC(".maps");

// The rank holds the first fragment's decision, and the note counts the later ones. Past its maximum they are
// orphans, so one admitted packet cannot carry a flood behind it.
union fragment_rank {
	__u32 word;
	struct {
		__u32 reason : 4;
		__u32 verdict : 2;
		__u32 rule : 10;
		__u32 disputed : 1;
		// The highest bits decide what a flood of first fragments evicts last.
		__u32 delivered : 1;
		__u32 reply : 1;
	};
};

static __always_inline struct table fragment_table(void)
{
	return (struct table){ array_at(&fragments, 0), FRAGMENT_SETS };
}

static __always_inline __u64 fragment_tag(const struct packet *p)
{
	return tag_of(hash_between(&p->tuple, p->fragment_id, 0), 0);
}

__global int fragment_remember(const struct packet *p)
{
	struct table t = fragment_table();
	union fragment_rank rank = { 0 };

	if (!p || !t.slots)
		return 0;
	rank.reason = p->decision.reason;
	rank.verdict = p->decision.verdict == VERDICT_REJECT ? VERDICT_DROP : p->decision.verdict;
	rank.rule = p->decision.rule;
	rank.delivered = is_delivered(p);
	rank.reply = p->decision.reason == REASON_REPLY;

	// Of two first fragments for different rules, we cannot know which the host will keep. The rest are then
	// orphans.
	__u64 tag = fragment_tag(p), earlier = timed_lookup(t, tag, p->now);
	union fragment_rank rival = { timed_rank(earlier) };

	rank.disputed = rival.disputed || (earlier && rival.rule != rank.rule);
	timed_put(t, tag, timed(rank.word, p->now + FRAGMENT_LIFETIME, 0), p->now);
	return 0;
}

// Decides a later fragment as its first was decided, or returns false for an orphan.
static __always_inline bool fragment_follow(struct packet *p)
{
	struct table t = fragment_table();

	if (!t.slots)
		return false;

	struct slot *slot = table_find(t, fragment_tag(p));
	__u64 state = slot ? timed_live(slot, READ_ONCE(slot->state), p->now) : 0;
	union fragment_rank rank = { timed_rank(state) };

	if (!slot || !state || (rank.disputed && rank.delivered) || timed_note(state) == TIMED_NOTE_MAX)
		return false;
	slot_replace(slot, state, state + timed(0, 0, 1));
	p->decision.rule = rank.rule;
	decide(p, rank.verdict, rank.reason);
	return true;
}

// Dropping a later fragment would waste its first, so it passes on credit, and the source's next packets pay.
static __always_inline void fragment_charge(struct packet *p)
{
	if (p->decision.verdict != VERDICT_PASS || p->decision.rule == NO_RULE)
		return;
	p->counted = COUNTED_PACKETS | COUNTED_BYTES;
	limits_force(p, ALL_LIMITS, 1);
}

// An orphan's first fragment may be late, or may never have existed.
static __always_inline void fragment_orphan(struct packet *p)
{
	if (!any_rule_matches_protocol(p->tuple.protocol) && !is_extension_header(p->tuple.protocol))
		decide(p, VERDICT_PASS, REASON_NO_RULE);
	else if (meter_builtin(p, BUILTIN_ORPHANS, CHARGE_SPEND))
		decide(p, VERDICT_PASS, REASON_ORPHAN_FRAGMENT);
	else
		refuse(p, REASON_ORPHAN_FRAGMENT);
}
