// An IPv4 or IPv6 address, in one shape.
#pragma once

#include <linux/types.h>

// In network byte order. An IPv4 address is stored IPv4-mapped, as ::ffff:a.b.c.d.
union address {
	__u8 bytes[16];
	__be32 words[4];
	__be64 halves[2];
};
