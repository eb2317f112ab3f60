//go:build !guest

// This test runs iproute2's ip, which the guest lacks.

package loader

import (
	"slices"
	"strings"
	"testing"

	"github.com/xdplimit/xdplimit/internal/netlab"
	"github.com/xdplimit/xdplimit/internal/testnet"
)

func TestRoutesThroughNexthopObjects(t *testing.T) {
	host := testnet.NewPair(t).Server
	must(t, host.SetSysctl("net/ipv4/nexthop_compat_mode", "0"))
	for _, command := range []string{
		"link add side up type veth peer name far",
		"link set far up",
		"nexthop add id 1 via 192.0.2.10 dev " + netlab.ServerInterface,
		"nexthop add id 2 via 198.51.100.1 dev side onlink",
		"route add default nhid 1",
		"route add 203.0.113.0/24 nhid 2",
	} {
		testnet.Run(t, host, "ip", strings.Fields(command)...)
	}
	var survey Survey
	pinDir := testnet.BPFFS(t)
	must(t, host.Do(func() (err error) {
		survey, err = TakeSurvey(Selection{}, pinDir)
		return err
	}))
	if len(survey.Interfaces) != 1 || survey.Interfaces[0].Name != netlab.ServerInterface ||
		!slices.Equal(survey.UnwatchedExits, []string{"side"}) {
		t.Errorf("got %+v", survey)
	}
}
