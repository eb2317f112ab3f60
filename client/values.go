package client

import (
	"bytes"
	"fmt"
	"net/netip"
	"time"
)

// Address is one IP address or a prefix. As text, a single address has no length after it.
type Address netip.Prefix

// Prefix returns the address as a prefix.
func (a Address) Prefix() netip.Prefix { return netip.Prefix(a) }

func (a Address) String() string {
	if a.Prefix().IsSingleIP() {
		return a.Prefix().Addr().String()
	}
	return a.Prefix().String()
}

// MarshalText implements [encoding.TextMarshaler].
func (a Address) MarshalText() ([]byte, error) { return []byte(a.String()), nil }

// UnmarshalText reads an address or a CIDR. It clears host bits and unwraps IPv4-mapped addresses.
func (a *Address) UnmarshalText(text []byte) error {
	var prefix netip.Prefix
	if bytes.ContainsRune(text, '/') {
		prefix, _ = netip.ParsePrefix(string(text))
	} else if addr, err := netip.ParseAddr(string(text)); err == nil {
		prefix = netip.PrefixFrom(addr, addr.BitLen())
	}
	if !prefix.IsValid() {
		return fmt.Errorf("%.60q is no IP address or prefix: write one like 192.0.2.7, 192.0.2.0/24 or 2001:db8::/64", text)
	}
	const mappedBits = 96
	if prefix.Addr().Is4In6() && prefix.Bits() >= mappedBits {
		prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-mappedBits)
	}
	*a = Address(prefix.Masked())
	return nil
}

// Duration is a length of time that reads as "90s" or "1h30m" in JSON.
type Duration time.Duration

func (d Duration) String() string { return time.Duration(d).String() }

// MarshalText implements [encoding.TextMarshaler].
func (d Duration) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText reads what [time.ParseDuration] does, except for negative times.
func (d *Duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	if err != nil || parsed < 0 {
		return fmt.Errorf("%.60q is no length of time: write one like 90s or 1h30m", text)
	}
	*d = Duration(parsed)
	return nil
}
