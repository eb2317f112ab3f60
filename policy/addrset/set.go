// Package addrset holds sets of addresses compactly enough for lists of millions.
package addrset

// Set is an immutable set of addresses. Its ranges are sorted, and neither overlap nor touch.
type Set struct {
	V4 []Range4
	V6 []Range6
}

// Range4 is a run of IPv4 addresses that includes both of its ends.
type Range4 struct{ First, Last uint32 }

// Range6 is a run of IPv6 addresses that includes both of its ends.
type Range6 struct{ First, Last Uint128 }

// Uint128 is an IPv6 address as a number.
type Uint128 struct{ Hi, Lo uint64 }
