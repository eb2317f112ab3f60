package sockets

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplimit/xdplimit/internal/netlab"
	"github.com/xdplimit/xdplimit/internal/testnet"
	"github.com/xdplimit/xdplimit/maps"
	"github.com/xdplimit/xdplimit/policy"
)

var at = netip.AddrPortFrom

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listen(t *testing.T, n *netlab.Namespace, address netip.AddrPort) {
	t.Helper()
	listener, err := n.ListenTCP(address)
	must(t, err)
	t.Cleanup(func() { must(t, listener.Close()) })
}

// dial connects, sends a byte, and returns the caller's address.
func dial(t *testing.T, n *netlab.Namespace, network string, from netip.Addr, to netip.AddrPort) netip.AddrPort {
	t.Helper()
	var conn net.Conn
	var err error
	if network == "tcp" {
		conn, err = n.DialTCP(t.Context(), from, to)
	} else {
		conn, err = n.DialUDP(t.Context(), from, to)
	}
	must(t, err)
	t.Cleanup(func() { must(t, conn.Close()) })
	_, err = conn.Write([]byte{1})
	must(t, err)
	return netip.MustParseAddrPort(conn.LocalAddr().String())
}

func inbound(local, remote netip.AddrPort) maps.Connection {
	return maps.Connection{Protocol: policy.TCP, Local: local, Remote: remote}
}

func outbound(protocol policy.Protocol, local, remote netip.AddrPort) maps.Connection {
	return maps.Connection{Protocol: protocol, Local: local, Remote: remote, Outbound: true}
}

func wantConnections(t *testing.T, n *netlab.Namespace, want ...maps.Connection) {
	t.Helper()
	// The last packet of a handshake, or a forwarded datagram, may still be on its way.
	var got []maps.Connection
	for deadline := time.Now().Add(20 * time.Second); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		must(t, n.Do(func() (err error) {
			got, err = Connections([]string{netlab.ServerInterface, "gone0"})
			return err
		}))
		missing := func(c maps.Connection) bool { return !slices.Contains(got, c) }
		if len(got) == len(want) && !slices.ContainsFunc(want, missing) {
			return
		}
	}
	t.Fatalf("got  %+v\nwant %+v", got, want)
}

func TestOwnConnections(t *testing.T) {
	for _, family := range netlab.Families {
		t.Run(family.Name, func(t *testing.T) {
			pair, peer := testnet.NewPair(t), family.Clients[0]
			listen(t, pair.Server, at(netip.IPv6Unspecified(), 80)) // shows IPv4 callers as mapped addresses
			listen(t, pair.Server, at(family.Server, 81))
			listen(t, pair.Client, at(peer, 443))
			loopback := at(netip.MustParseAddr("127.0.0.1"), 80)
			dial(t, pair.Server, "tcp", netip.Addr{}, loopback)
			unconnected, err := pair.Server.ListenUDP(at(family.Server, 53))
			must(t, err)
			defer unconnected.Close()

			wantConnections(t, pair.Server,
				inbound(at(family.Server, 80), dial(t, pair.Client, "tcp", peer, at(family.Server, 80))),
				inbound(at(family.Server, 81), dial(t, pair.Client, "tcp", peer, at(family.Server, 81))),
				outbound(policy.TCP, dial(t, pair.Server, "tcp", family.Server, at(peer, 443)), at(peer, 443)),
				outbound(policy.UDP, dial(t, pair.Server, "udp", family.Server, at(peer, 53)), at(peer, 53)),
			)
		})
	}
}

func TestUnfinishedHandshakes(t *testing.T) {
	pair, server, client := testnet.NewPair(t), netlab.IPv4.Server, netlab.IPv4.Clients[0]
	listen(t, pair.Server, at(server, 80))
	testnet.Run(
		t,
		pair.Client,
		"nft",
		"add table ip deaf; add chain ip deaf in { type filter hook input priority 0; policy drop; }",
	)
	must(t, pair.Client.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		must(t, err)
		t.Cleanup(func() { must(t, unix.Close(fd)) })
		must(t, unix.Bind(fd, &unix.SockaddrInet4{Addr: client.As4(), Port: 4000}))
		if err := unix.Connect(fd, &unix.SockaddrInet4{Addr: server.As4(), Port: 80}); !errors.Is(err, unix.EINPROGRESS) {
			t.Fatalf("connect: %v", err)
		}
		return nil
	}))
	// This later datagram shows that the SYN has arrived.
	udp, err := pair.Server.ListenUDP(at(server, 9))
	must(t, err)
	defer udp.Close()
	marker := dial(t, pair.Client, "udp", client, at(server, 9))
	_, err = udp.Read(make([]byte, 1))
	must(t, err)

	wantConnections(t, pair.Server)
	wantConnections(t, pair.Client,
		outbound(policy.TCP, at(client, 4000), at(server, 80)),
		outbound(policy.UDP, marker, at(server, 9)),
	)
}

// The container's IPv4 is translated, as by Docker, and its IPv6 is routed.
func TestContainersConnections(t *testing.T) {
	pair, container := testnet.NewPair(t), testnet.NewNamespace(t)
	prefix, addr := netip.MustParsePrefix, netip.MustParseAddr
	inner4, inner6, bridge4 := addr("198.51.100.2"), addr("fd00::2"), addr("198.51.100.1")
	must(t, errors.Join(
		netlab.Connect(
			netlab.End{
				Namespace: pair.Server,
				Interface: "lab-bridge",
				Addresses: []netip.Prefix{prefix("198.51.100.1/24"), prefix("fd00::1/64")},
			},
			netlab.End{
				Namespace: container,
				Interface: "lab-inner",
				Addresses: []netip.Prefix{prefix("198.51.100.2/24"), prefix("fd00::2/64")},
			},
		),
		container.AddRoute("lab-inner", netlab.IPv4.Network, bridge4),
		container.AddRoute("lab-inner", netlab.IPv6.Network, addr("fd00::1")),
		pair.Client.AddRoute(netlab.ClientInterface, prefix("fd00::/64"), netlab.IPv6.Server),
		pair.Server.SetSysctl("net/ipv4/ip_forward", "1"),
		pair.Server.SetSysctl("net/ipv6/conf/all/forwarding", "1"),
	))
	testnet.Run(t, pair.Server, "nft", `table inet docker {
		chain in { type nat hook prerouting priority -100; tcp dport 8080 dnat ip to 198.51.100.2:80; }
		chain out { type nat hook postrouting priority 100; ip saddr 198.51.100.2 masquerade; }
		chain through { type filter hook forward priority 0; ct state invalid drop; }
	}`)
	host, peer4, peer6 := netlab.IPv4.Server, netlab.IPv4.Clients[0], netlab.IPv6.Clients[0]
	listen(t, pair.Client, at(netip.IPv6Unspecified(), 443))
	listen(t, container, at(netip.IPv6Unspecified(), 80))
	dial(t, pair.Client, "udp", peer6, at(inner6, 53)) // unproven, so left out

	// Masquerading keeps a port that is free.
	wantConnections(t, pair.Server,
		outbound(policy.TCP, at(host, dial(t, container, "tcp", inner4, at(peer4, 443)).Port()), at(peer4, 443)),
		outbound(policy.UDP, at(host, dial(t, container, "udp", inner4, at(peer4, 53)).Port()), at(peer4, 53)),
		inbound(at(host, 8080), dial(t, pair.Client, "tcp", peer4, at(host, 8080))),
		outbound(policy.TCP, dial(t, container, "tcp", inner6, at(peer6, 443)), at(peer6, 443)),
		inbound(at(inner6, 80), dial(t, pair.Client, "tcp", peer6, at(inner6, 80))),
	)
}
