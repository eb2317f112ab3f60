package policy

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

var protocolNames = map[Protocol]string{
	ICMP: "icmp", 2: "igmp", 4: "ipip", TCP: "tcp", UDP: "udp", 47: "gre", 50: "esp",
	ICMPv6: "icmpv6", 89: "ospf", 112: "vrrp", SCTP: "sctp",
}

// ParseProtocol reads a protocol's name or number. "icmp" is ICMP alone here; in a policy it means ICMPv6 too.
func ParseProtocol(text string) (Protocol, error) {
	text = strings.TrimSpace(text)
	if number, err := strconv.ParseUint(text, 10, 8); err == nil {
		return Protocol(number), nil
	}
	for protocol, name := range protocolNames {
		if strings.EqualFold(text, name) {
			return protocol, nil
		}
	}
	known := append(slices.Sorted(maps.Values(protocolNames)), "a number up to 255")
	return 0, fault(quote(text)+" is no protocol", suggest(text, known))
}

// String returns the protocol's name, or its number if it has none.
func (p Protocol) String() string {
	if name, ok := protocolNames[p]; ok {
		return name
	}
	return strconv.Itoa(int(p))
}

// HasPorts reports whether rules can match the protocol by port.
func (p Protocol) HasPorts() bool { return p == TCP || p == UDP || p == SCTP }

// String returns "80" or "8000-8099".
func (r PortRange) String() string {
	if r.First == r.Last {
		return strconv.Itoa(int(r.First))
	}
	return fmt.Sprintf("%d-%d", r.First, r.Last)
}

func parsePorts(s string) (PortRange, error) {
	low, high := cutRange(s)
	first, firstErr := strconv.ParseUint(low, 10, 16)
	last, lastErr := strconv.ParseUint(high, 10, 16)
	switch {
	case firstErr != nil || lastErr != nil:
		return PortRange{}, fault(quote(s)+" is no port or range of ports",
			"write numbers up to 65535, as in [80, 443, 8000-8099]")
	case first > last:
		return PortRange{}, fault("the range "+quote(s)+" runs backwards", fmt.Sprintf("write %d-%d", last, first))
	}
	return PortRange{uint16(first), uint16(last)}, nil
}

// HasProtocol reports whether packets of the protocol can match.
func (m Match) HasProtocol(p Protocol) bool {
	return len(m.Protocols) == 0 || slices.Contains(m.Protocols, p)
}

func (b *builder) readMatch(n *node, rule *Rule) error {
	m := &rule.Match
	err := n.decode("match", []field{
		{"protocol", oneOrMore(text(m.addProtocol))},
		{"ports", oneOrMore(appendTo(&m.Ports, parsePorts))},
		{"source_ports", oneOrMore(appendTo(&m.SourcePorts, parsePorts))},
		{"from", b.selection(&m.From, "rules."+rule.Name+".from")},
		{"to", b.selection(&m.To, "rules."+rule.Name+".to")},
	})
	if err != nil {
		return err
	}
	if from, to := families(m.From), families(m.To); from&to == 0 {
		return fault("from and to have no IP version in common, so the rule can never match",
			"give both IPv4 addresses, or both IPv6")
	}
	return m.settlePorts()
}

func (m *Match) addProtocol(s string) error {
	protocol, err := ParseProtocol(s)
	if err != nil {
		return err
	}
	m.Protocols = append(m.Protocols, protocol)
	if strings.EqualFold(s, ICMP.String()) {
		m.Protocols = append(m.Protocols, ICMPv6)
	}
	slices.Sort(m.Protocols)
	m.Protocols = slices.Compact(m.Protocols)
	return nil
}

// settlePorts sees to it that a match with ports names protocols that have them.
func (m *Match) settlePorts() error {
	if len(m.Ports)+len(m.SourcePorts) == 0 {
		return nil
	}
	if len(m.Protocols) == 0 {
		m.Protocols = []Protocol{TCP, UDP}
	}
	for _, protocol := range m.Protocols {
		if !protocol.HasPorts() {
			return fault(fmt.Sprintf("protocol %s has no ports, so it can never match", protocol),
				"remove the ports, or give it a rule of its own")
		}
	}
	return nil
}

// family is a set of IP versions.
type family uint8

const (
	ipv4 family = 1 << iota
	ipv6
)

// families returns the IP versions that lists may hold.
func families(lists []*AddressList) family {
	if len(lists) == 0 {
		return ipv4 | ipv6
	}
	var found family
	for _, list := range lists {
		if len(list.Sources) > 0 {
			return ipv4 | ipv6
		}
		for _, r := range list.Inline {
			if r.From().Is4() {
				found |= ipv4
			} else {
				found |= ipv6
			}
		}
	}
	return found
}
