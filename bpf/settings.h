// What steers the datapath as a whole.
#pragma once

#include "base.h"

// Fixed at load. The verifier knows these values, and cuts out the code that they turn off.
struct load_constants {
	__u64 seeds[10];
	__u64 coarse_epoch; // both clocks count from the moment that the state was created
	__u64 fine_epoch;
	__u64 tick_ns;
	__u32 source_sets; // in each table that is keyed by source
	__u32 flow_sets;

	// What the policy uses.
	__u8 rule_words; // of 64 rules each
	bool ports;
	bool source_ports;
	bool source_lists;
	bool destination_lists;
	bool several_limits; // on one rule
	bool other_keys;     // limits that do not go by the source's address
	bool ceilings;
	bool windows; // sliding windows or `concurrent`, which share their counters
	bool concurrent;
	bool strays;
	bool auto_bans;
	bool rehearsals; // limits with `observe: true`
	bool reject;
	bool observe;

	// How this copy of the program is run.
	bool raw_ip;	     // packets have no Ethernet header
	bool injected_clock; // replay and tests set the time
	bool traced;	     // each decision is left in `trace`
	bool dry_run;	     // nothing else is written
};

volatile const struct load_constants constants;

enum {
	PREFIX_LENGTHS = 129
};

// The prefix lengths that operators' bans and allowances have, in one address family.
struct lengths {
	__u32 count;
	__u32 lengths[PREFIX_LENGTHS]; // plus one; zero marks a hole
};

// Outlives every program. Rarely written, so that all cores keep it in their caches.
struct shared_state {
	__u64 injected_now;
	__u64 proven_until;  // some source counts as proven until then
	__u64 crowded_until; // the flow table has lately forgotten a live inbound flow
	__u32 egress_blind;  // replies may leave by an interface that we do not watch
	struct lengths override_lengths[2];
};

struct shared_state shared SEC(".data.shared");
