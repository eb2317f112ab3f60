package policy

import (
	"slices"
	"strings"
	"testing"
)

func TestDescribe(t *testing.T) {
	rehearsal := withRule("match: {protocol: [tcp, 99], from: {file: a}}, " +
		"limits: {packets: 1/s, observe: true}, ban: {after: 1, max: 10min}")
	manyPorts := withMatch("ports: [" + numbered(20, "%d, ") + "]")
	rules := slices.Concat(parse(t, fullPolicy()).Rules, parse(t, rehearsal).Rules, parse(t, manyPorts).Rules)

	got := each(rules, func(r Rule) string { return strings.Join(r.Describe(), "\n") })
	equal(t, got, []string{
		`Matches tcp or udp from port 123 or 11211.
Drops all of it.`,
		`Matches tcp to port 443 from group partners or 2001:db8::/32.
Passes all of it.`,
		`Matches tcp to port 80, 443 or 8000-8099.
Allows each source (IPv4 /32, IPv6 /64) 40 new connections at once, then 20/s: at most 1240 in any 1min.
Allows each source (IPv4 /32, IPv6 /64) at most 600 new connections in any 1min.
Allows each subnet (IPv4 /20, IPv6 /48) 200 new connections at once, then 200/s: at most 12200 in any 1min.
Allows all sources together 5000 stray TCP packets at once, then 5000/s: at most 305000 in any 1min.
Allows each source (IPv4 /32, IPv6 /64) at most 100 open TCP connections.
Observed: would allow each source (IPv4 /32, IPv6 /64) 3 new connections at once, then 5/2s: at most 153 in any 1min.
Sets no ceiling: the total grows with the number of sources.
Refuses the excess, and answers a new connection with a reset.
Bans a source from the whole host for 5min after 200 refusals within 30s, doubling on each repeat up to 2h.`,
		`Matches udp to port 53 addressed to 192.0.2.53.
Allows the traffic to each destination (IPv4 /32, IPv6 /128) 200 packets at once, then 200/s: at most 12200 in any 1min.
Allows each flow 64KiB at once, then 1MB/s: at most 60065536B in any 1min.
Drops the excess.
Bans a source from this rule for 10min after 50 refusals within 1min, doubling on each repeat up to 1d.`,
		`Matches icmp or icmpv6.
Allows each source (IPv4 /32, IPv6 /64) 1 packet at once, then 1/h: at most 2 in any 1h.
Sets no ceiling: the total grows with the number of sources.
Drops the excess.`,
		`Matches tcp or protocol 99 from the addresses in /etc/xdplimit/a.
Observed: would allow each source (IPv4 /32, IPv6 /64) 1 packet at once, then 1/s: at most 61 in any 1min.
Refuses nothing: every limit is only observed.
Would ban a source from this rule for 10min after 1 refusal within 1min.`,
		`Matches tcp or udp to port 0, 1, 2, 3, 4, 5, 6, 7 or 12 more.
Drops all of it.`,
	})
}
