package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplimit/xdplimit/client"
	"github.com/xdplimit/xdplimit/internal/netlab"
)

const oneConnection = "rules: [{name: web, match: {protocol: tcp, ports: 80}, limits: [{connections: 1/d, burst: 1}]}]"

// awaitDrop returns once the filter has dropped one more packet of a source that it always drops.
func (l *lab) awaitDrop(send func(number int) error) {
	l.t.Helper()
	before := l.Packets("", "drop")
	l.Await("the filter", func() bool {
		_ = send(0) // fails while there is no link
		return l.Packets("", "drop") > before && l.Status().State == client.Enforcing
	})
}

func TestLimitsReturnWithTheirInterface(t *testing.T) {
	inEachMode(t, func(l *lab, mode string) {
		limited, banned, newcomer := netlab.IPv4.Clients[0], netlab.IPv4.Clients[1], netlab.IPv4.Clients[2]
		l.policy(oneConnection)
		l.Start("--attach", mode)
		l.Run("ban", banned.String())
		open, probe := l.connects(limited, webPort), l.sender(banned, l.newSink(9))
		for range 3 {
			l.unplug()
			must(l.t, l.pair.Connect())
			l.awaitDrop(probe)
			l.isDropped(limited, webPort)
			l.isDropped(banned, sshPort)
			must(l.t, echo(open, 1))
		}
		l.connects(newcomer, webPort)
		l.isDropped(newcomer, webPort)
	})
}

func TestTheDocumentedCapabilitiesAreEnough(t *testing.T) {
	inEachMode(t, func(l *lab, mode string) {
		const nobody = 65534
		limited, banned, blocked := netlab.IPv4.Clients[0], netlab.IPv6.Clients[1], netlab.IPv4.Clients[2]
		serveEcho(l.t, l.clients, webPort)
		fetch := l.opens(l.server, netlab.IPv4.Server, at(blocked, webPort))
		l.policy("block: %s\n%s", blocked, oneConnection)
		bpffs := filepath.Dir(l.PinDir)
		for _, path := range []string{l.Dir, l.PolicyFile(), bpffs, filepath.Dir(bpffs)} {
			must(l.t, os.Chown(path, nobody, nobody))
		}
		unprivileged := func(cmd *exec.Cmd) {
			cmd.SysProcAttr = &syscall.SysProcAttr{
				Credential:  &syscall.Credential{Uid: nobody, Gid: nobody},
				AmbientCaps: []uintptr{unix.CAP_BPF, unix.CAP_NET_ADMIN, unix.CAP_PERFMON},
			}
		}
		start := func() (kill func()) {
			cmd := l.Command(l.t.Context(), "run", "--attach", mode)
			unprivileged(cmd)
			agent, err := l.Site.Start(cmd)
			must(l.t, err)
			kill = func() { must(l.t, agent.Signal(syscall.SIGKILL)); agent.Wait() }
			l.t.Cleanup(kill)
			must(l.t, agent.AwaitReady(l.t.Context()))
			return kill
		}

		kill := start()
		l.connects(limited, webPort)
		l.Run("ban", banned.String())
		kill()
		kill = start()
		l.policy("capacity: {sources: 5000, flows: 5000, bans: 5000}\nblock: %s\n%s", blocked, oneConnection)
		l.Run("reload")
		must(l.t, echo(fetch, 1))
		l.unplug()
		must(l.t, l.pair.Connect())
		l.awaitDrop(l.sender(blocked, l.newSink(9)))
		l.isDropped(limited, webPort)
		l.isDropped(banned, sshPort)
		l.Run("flows")

		kill()
		equal(l.t, "the exit status of detach", l.TryWith(unprivileged, "detach").Status, 0)
		l.connects(blocked, webPort)
		if _, err := os.Stat(l.PinDir); !errors.Is(err, os.ErrNotExist) {
			l.t.Errorf("the pin folder is left behind: %v", err)
		}
	})
}

func TestAnUpgradeToAnotherCapacityCarriesEverythingOver(t *testing.T) {
	inEachFamily(t, func(l *lab, family netlab.Family) {
		flooder, banned, blocked, outlaw := family.Clients[0], family.Clients[1], family.Clients[2], family.Clients[3]
		write := func(capacity int) {
			l.policy(`capacity: {sources: %d, flows: %[1]d, bans: %[1]d}
block: %s
rules:
  - {name: flood, match: {protocol: udp}, limits: [{packets: 1/d, burst: 10}]}
  - {name: web, match: {protocol: tcp, ports: 80}, limits: [{connections: 1/d, burst: 1}], ban: {after: 1}}
  - {name: ssh, match: {protocol: tcp, ports: 22}, limits: [{concurrent: 1}, {strays: 1/d, burst: 1}]}`,
				capacity, blocked)
		}
		write(1000)
		agent := l.Start()
		l.Run("ban", banned.String())
		serveEcho(l.t, l.clients, webPort)
		// Each of these works only while the filter remembers it.
		fetch := l.opens(l.server, family.Server, at(blocked, webPort))
		spared, seated := l.connects(outlaw, webPort), l.connects(flooder, sshPort)
		l.isDropped(outlaw, webPort)
		sink := l.newSink(9)
		loads := []*load{
			keepUp(l.t, "the flood", time.Millisecond, l.sender(flooder, sink)),
			keepUp(l.t, "the banned source", time.Millisecond, l.sender(banned, sink)),
			keepUp(l.t, "the open connections", 2*time.Millisecond, func(int) error {
				return errors.Join(echo(fetch, 1), echo(spared, 1), echo(seated, 1))
			}),
		}

		for i, capacity := range []int{100_000, 64, 1000} {
			agent.Stop(syscall.SIGTERM)
			write(capacity)
			agent = l.Start()
			l.isDropped(outlaw, webPort)
			l.isDropped(flooder, sshPort)
			what := fmt.Sprintf("at a capacity of %d, drops by ", capacity)
			equal(l.t, what+"the automatic ban", l.counted("drop", "auto_ban"), uint64(i+1))
			equal(l.t, what+"the full seat", l.Packets("ssh", "drop"), uint64(i+1))
			equal(l.t, what+"the list", l.counted("drop", "block"), 0)
		}
		for _, load := range loads {
			load.stop()
		}
		passed := sink.count()
		equal(l.t, "datagrams of the flooder", passed[flooder], 10)
		equal(l.t, "datagrams of the banned source", passed[banned], 0)
	})
}
