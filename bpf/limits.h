// Applies a rule's limits to a packet, from the narrowest to the widest.
#pragma once

#include "meter.h"

// Charges those of the limits from `first` to `end` that count this packet, and stops at one that refuses.
// It leaves that one's index in the decision.
__global bool limits_charge(struct packet *p, __u32 first, __u32 end, __s64 times, enum charge how)
{
	if (!p)
		return true;

	const struct rule *rule = rule_at(p->decision.rule);

#pragma nounroll
	for (__u32 i = 0; i < MAX_LIMITS && first + i < end; i++) {
		const struct limit *limit = limit_at(rule, first + i);

		if (!(limit->counts & p->counted))
			continue;
		if (how != CHARGE_FORCE)
			p->decision.limit = first + i;
		if (!meter(p, limit, times * amount_of(p, limit), how, meter_bucket_outlined) && how != CHARGE_FORCE)
			return false;
	}
	return true;
}

// Starts to fetch what the rule's enforced limits from `first` on will read, so that their cache misses overlap instead
// of following each other. BPF has no prefetch, but a load whose value nobody waits for does as well.
__global int limits_prefetch(const struct packet *p, __u32 first)
{
	if (!p)
		return 0;

	const struct rule *rule = rule_at(p->decision.rule);

#pragma nounroll
	for (__u32 i = 0; i < MAX_LIMITS && first + i < rule->enforced.end; i++) {
		const struct limit *limit = limit_at(rule, first + i);

		if (limit->counts & p->counted && !is_ceiling(limit))
			meter_prefetch(p, limit);
	}
	return 0;
}

// A limit that refuses takes back what its tier has spent, but not what narrower ones have: so a ceiling hides
// no flooder. The source's own limits are asked first, so that its steady refusals write nothing; the
// caller may have asked those before `unasked`.
static __always_inline bool limits_admit_several(struct packet *p, const struct rule *rule, const struct stage *stage,
						 __u32 unasked)
{
	if (stage->own_end > stage->first + 1 && !limits_charge(p, unasked, stage->own_end, 1, CHARGE_PEEK))
		return false;
	if (limits_charge(p, stage->first, stage->end, 1, CHARGE_SPEND))
		return true;

	__u32 tier = limit_at(rule, p->decision.limit)->tier;

	if (tier < p->decision.limit)
		limits_charge(p, tier, p->decision.limit, -1, CHARGE_FORCE);
	return false;
}

// Some limit of the stage must count this packet.
static __always_inline bool limits_admit(struct packet *p, const struct rule *rule, const struct stage *stage)
{
	const struct limit *limit = limit_at(rule, stage->first);
	bool alone = !CONSTANT(several_limits) || stage->end == stage->first + 1;

	// The first limit is the one that refuses most of a flood, so it is asked inline, before any other is fetched.
	p->decision.limit = stage->first;
	if ((alone || limit->counts & p->counted) &&
	    !meter(p, limit, amount_of(p, limit), alone ? CHARGE_SPEND : CHARGE_PEEK, meter_bucket))
		return false;
	if (alone)
		return true;
	limits_prefetch(p, stage->first + 1);
	return limits_admit_several(p, rule, stage, stage->first + 1);
}
