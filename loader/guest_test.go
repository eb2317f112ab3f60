//go:build guest

package loader

import (
	"errors"
	"net"
	"os"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/xdplimit/xdplimit/internal/testnet"
)

func TestVLANIsChargedOnce(t *testing.T) {
	l := newLab(t)
	l.veths("eth0")
	l.add(&netlink.Vlan{LinkAttrs: l.over("eth0", "eth0.100"), VlanId: 100})
	tagged, untagged, progs := l.wire(peerOf("eth0"), "eth0.100", 100), l.wireTo("eth0"), programs(t)
	loader := l.start(Auto, progs, "eth0.100")
	tagged.expectCharges(progs, 1)
	untagged.expectCharges(progs, 0)

	must(t, loader.Apply(Selection{Interfaces: []string{"eth*"}}, progs))
	tagged.expectCharges(progs, 1)
	untagged.expectCharges(progs, 1)
}

func (l *lab) enslave(bond string, members ...string) {
	l.Helper()
	for _, name := range members {
		member := l.link(name)
		must(l, errors.Join(netlink.LinkSetDown(member), netlink.LinkSetMaster(member, l.link(bond))))
	}
}

func TestBondIsFilteredOnItsMembers(t *testing.T) {
	l := newLab(t)
	l.veths("eth0", "eth1")
	l.add(netlink.NewLinkBond(named("bond1")))
	l.add(&netlink.Vlan{LinkAttrs: l.over("bond1", "bond1.7"), VlanId: 7})
	progs := programs(t)
	loader := l.start(Auto, progs, "bond1*", "eth0")

	// One member has our program already, and one gets it by joining.
	l.enslave("bond1", "eth0", "eth1")
	l.follow(loader, "both members are filtered", filtering("eth0", "eth1"))
	for _, member := range []string{"eth0", "eth1"} {
		l.wire(peerOf(member), "bond1", 0).expectCharges(progs, 1)
		l.wire(peerOf(member), "bond1.7", 7).expectCharges(progs, 1)
		if got := l.statusOf(loader, member); got.Mode != Native {
			t.Errorf("got %+v", got)
		}
	}
	if got := l.statusOf(loader, "bond1.7").Via; !slices.Equal(got, []string{"eth0", "eth1"}) {
		t.Errorf("bond1.7 is filtered via %v", got)
	}

	must(t, netlink.LinkSetNoMaster(l.link("eth1")))
	l.follow(loader, "the former member is let go", filtering("eth0"))
	must(t, loader.Detach())
	l.expectClean()
}

func TestWireGuard(t *testing.T) {
	l := newLab(t)
	l.add(&netlink.Wireguard{LinkAttrs: named("wg0")})
	loader := l.start(Auto, programs(t), "wg0")
	if got := l.statusOf(loader, "wg0"); got.Mode != TC || got.EgressGap != "" {
		t.Errorf("got %+v", got)
	}
	for _, o := range l.device("wg0").occupants() {
		expectWords(t, describeProgram(o.id), "_l3")
	}
}

// borrowVirtio brings the guest's two joined devices into the tests' namespace for a while.
func (l *lab) borrowVirtio(mtu int) {
	l.Helper()
	testnet.RequireGuest(l)
	home, err := netns.GetFromPid(os.Getppid())
	must(l, err)
	guest, err := netlink.NewHandleAt(home, unix.NETLINK_ROUTE)
	must(l, err)
	l.Cleanup(func() { guest.Close(); home.Close() })
	for _, name := range []string{"eth0", "eth1"} {
		device, err := guest.LinkByName(name)
		must(l, err)
		must(l, guest.LinkSetNsPid(device, os.Getpid()))
		device = l.link(name)
		l.Cleanup(func() { must(l, errors.Join(netlink.LinkSetMTU(device, 1500), netlink.LinkSetNsFd(device, int(home)))) })
		must(l, errors.Join(netlink.LinkSetMTU(device, mtu), netlink.LinkSetUp(device)))
		eventually(l, "it has a carrier", func() bool { return l.link(name).Attrs().Flags&net.FlagRunning != 0 })
	}
}

func TestVirtio(t *testing.T) {
	l := newLab(t)
	l.borrowVirtio(1500)
	w := l.wire("eth1", "eth0", 0)
	for _, mode := range []Mode{Native, Generic, TC, Native} {
		progs := programs(t)
		loader := l.start(mode, progs, "eth0")
		w.expectCharges(progs, 1)
		loader.Close()
	}
	must(t, Detach(l.pinDir))
	l.expectClean()
}

func TestVirtioWithJumboFrames(t *testing.T) {
	l := newLab(t)
	l.borrowVirtio(9000)
	w, progs := l.wire("eth1", "eth0", 0), programs(t)
	w.frame = append(w.frame, make([]byte, 9000-probeSize)...)
	loader := l.start(Auto, progs, "eth0")
	got := l.statusOf(loader, "eth0")
	t.Logf("%+v", got)
	if got.Mode != Native { // the driver learned multi-buffer XDP after 6.1
		expectWords(t, got.Fallback, "virtio_net", "MTU")
	}
	w.expectCharges(progs, 1)

	// The doctor's cure.
	must(t, netlink.LinkSetMTU(l.link("eth0"), 3506))
	must(t, loader.Apply(Selection{Interfaces: []string{"eth0"}}, progs))
	if got := l.statusOf(loader, "eth0"); got.Mode != Native {
		t.Errorf("got %+v", got)
	}
	must(t, loader.Detach())
}
