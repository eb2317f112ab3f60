package main

import (
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/xdplimit/xdplimit/client"
	"github.com/xdplimit/xdplimit/policy/addrset"
	"github.com/xdplimit/xdplimit/policy/blocklist"
)

func addressFileFlag(cmd *cobra.Command, file *string) {
	cmd.Flags().StringVar(file, "file", "", "read addresses from a `list` in any format, or from standard input with -")
}

// addresses returns those on the command line, and those in file if it is set. Unless private is set, an entry of
// the file that covers a whole private range does not count for that range, as in a policy's block list.
func (e *env) addresses(args []string, file string, private bool) ([]client.Address, error) {
	addresses := make([]client.Address, len(args))
	for i, arg := range args {
		if err := addresses[i].UnmarshalText([]byte(arg)); err != nil {
			return nil, usageErrorf("%v", err)
		}
	}
	if file == "" {
		return addresses, nil
	}
	list, err := e.readList(file)
	if err != nil {
		return nil, usageErrorf("read the addresses: %v", err)
	}
	set := list.Addresses
	if !private && len(list.LeftOut) > 0 {
		set = list.Guarded
		fmt.Fprintf(e.stderr, "xdplimit: left out %v, which may be this host's own network; --force includes them\n",
			list.LeftOut)
	}
	return slices.Concat(addresses, separate(set, list.Entries)), nil
}

func (e *env) readList(path string) (*blocklist.List, error) {
	if path == "-" {
		return blocklist.Read(e.stdin, "standard input")
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return blocklist.Read(file, path)
}

// separate undoes the joining of neighbours in a set, so that each address of a list is a ban that can be lifted
// alone. It splits the narrowest prefixes first, and makes no more pieces than the list had entries.
func separate(set *addrset.Set, entries int) []client.Address {
	prefixes := slices.Collect(set.Prefixes())
	hostBits := func(p netip.Prefix) int { return p.Addr().BitLen() - p.Bits() }
	slices.SortStableFunc(prefixes, func(a, b netip.Prefix) int { return hostBits(a) - hostBits(b) })

	spare := entries - len(prefixes)
	addresses := make([]client.Address, 0, entries)
	for _, p := range prefixes {
		more := 1<<min(hostBits(p), 30) - 1
		if more > max(spare, 0) {
			addresses = append(addresses, client.Address(p))
			continue
		}
		spare -= more
		for addr := p.Addr(); p.Contains(addr); addr = addr.Next() {
			addresses = append(addresses, client.Address(netip.PrefixFrom(addr, addr.BitLen())))
		}
	}
	return addresses
}

func nameAddresses(addresses []client.Address) string {
	if len(addresses) == 1 {
		return addresses[0].String()
	}
	return fmt.Sprintf("%d addresses and prefixes", len(addresses))
}
