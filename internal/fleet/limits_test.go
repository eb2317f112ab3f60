package fleet

import (
	"math"
	"net/netip"
	"syscall"
	"testing"
	"time"
)

// A load is one source's new connections to one port, spread over the hosts.
type load struct {
	source netip.Addr
	port   uint16
	rates  [3]float64 // a second, on each host
}

// play sends the loads side by side, and returns the seconds that it took. It makes up for no long stall, which
// would turn a steady sender into a bursty one.
func play(hosts []*host, length time.Duration, loads ...load) float64 {
	const tick, longestStep = 10 * time.Millisecond, 100 * time.Millisecond
	due := make([][3]float64, len(loads))
	start := time.Now()
	for last := start; last.Sub(start) < length; time.Sleep(tick) {
		step := min(time.Since(last), longestStep).Seconds()
		last = time.Now()
		for i, l := range loads {
			for j, h := range hosts {
				for due[i][j] += l.rates[j] * step; due[i][j] >= 1; due[i][j]-- {
					h.syn(l.source, l.port)
				}
			}
		}
	}
	return time.Since(start).Seconds()
}

func total(hosts []*host, rule, verdict string) (packets float64) {
	for _, h := range hosts {
		packets += float64(h.Packets(rule, verdict))
	}
	return packets
}

func TestSharedLimitsHoldAcrossThreeAgents(t *testing.T) {
	t.Parallel()
	_, hosts := joinedFleet(t, `
rules:
  - {name: even, match: {ports: 1}, limits: &bucket {connections: 100/s, burst: 100, shared: true}}
  - {name: skewed, match: {ports: 2}, limits: *bucket}
  - {name: fair, match: {ports: 3}, limits: *bucket}
  - {name: short-window, match: {ports: 4}, limits: {connections: 100/s, algorithm: sliding-window, shared: true}}
  - {name: long-window, match: {ports: 5}, limits: {connections: 600/h, algorithm: sliding-window, shared: true}}
  - {name: fair-window, match: {ports: 6}, limits: {connections: 200/5s, algorithm: sliding-window, shared: true}}
`)
	seconds := play(hosts, time.Minute,
		load{alice, 1, [3]float64{1000. / 3, 1000. / 3, 1000. / 3}},
		load{bob, 2, [3]float64{900, 50, 50}},
		load{carol, 3, [3]float64{81, 4.5, 4.5}},
		load{dave, 4, [3]float64{100, 100, 100}},
		load{dave, 5, [3]float64{8, 8, 8}},
		load{dave, 6, [3]float64{10, 10, 10}},
	)

	oneBucket := 100 + 100*seconds
	for _, c := range []struct {
		rule            string
		alone, deviance float64 // what one node would admit of it all, and how far the fleet may be from that
	}{
		{"even", oneBucket, 0.05},
		{"skewed", oneBucket, 0.05},
		{"short-window", 100 * math.Ceil(seconds/1.25), 0.15},
		{"long-window", 600, 0.2},
	} {
		got := total(hosts, c.rule, "pass")
		t.Logf("%s: admitted %.0f, against %.0f on one node (%+.1f%%)", c.rule, got, c.alone, 100*(got/c.alone-1))
		if math.Abs(got/c.alone-1) > c.deviance {
			t.Errorf("%s is more than %.0f%% off", c.rule, 100*c.deviance)
		}
	}
	for _, rule := range []string{"fair", "fair-window"} {
		passed, dropped := total(hosts, rule, "pass"), total(hosts, rule, "drop")
		t.Logf("%s: admitted %.0f, refused %.0f", rule, passed, dropped)
		if dropped > 0 || passed < 1000 {
			t.Errorf("%s is within its limit, and lost some", rule)
		}
	}
}

// No token comes back during a test. Usage is reported two connections at a time.
const twentyADay = `
rules:
  - {name: daily, match: {ports: 80}, limits: {connections: 20/d, shared: true}}
`

// awaitCharged has a source spend ten on one host, and returns once another has been charged with them.
func awaitCharged(source netip.Addr, spender, other *host) {
	other.tb.Helper()
	if got := spender.admits(source, 80, 10); got != 10 {
		other.tb.Fatalf("the first host admitted %d of 10", got)
	}
	admitted := 0
	for got := 2; got == 2; admitted += got {
		time.Sleep(1500 * time.Millisecond)
		got = other.admits(source, 80, 2)
	}
	// Each round that a settlement is late lets two more by. Without any it would be twenty.
	if admitted < 10 || admitted > 16 {
		other.tb.Fatalf("the second host admitted %d, want about 10", admitted)
	}
}

func TestARestartChargesNothingTwiceAndUnbanClearsTheAccount(t *testing.T) {
	t.Parallel()
	_, hosts := joinedFleet(t, twentyADay)
	a, b := hosts[0], hosts[1]
	awaitCharged(alice, a, b)

	a.admits(bob, 80, 8)
	b.Run("unban", alice.String())
	time.Sleep(1500 * time.Millisecond)
	a.agent.Stop(syscall.SIGKILL)
	a.start()
	awaitJoined(a)
	a.admits(bob, 80, 2)
	b.admits(alice, 80, 2)
	time.Sleep(2500 * time.Millisecond)
	if got := a.admits(bob, 80, 20); got != 10 {
		t.Errorf("after a restart, %d were left of 10", got)
	}
	if got := b.admits(alice, 80, 20); got != 18 {
		t.Errorf("after an unban, %d were left of 18", got)
	}
}

func TestOnlyHeavySourcesReachRedis(t *testing.T) {
	t.Parallel()
	server, hosts := newFleet(t, twentyADay, 0)
	server.Start()
	h := hosts[0]
	h.start()
	awaitJoined(h)
	for n := range 2000 {
		h.syn(source(n).Prefix.Addr(), 80)
	}
	h.Await("the forged SYNs", func() bool { return h.Packets("daily", "pass") > 1000 })
	for range 500 {
		h.syn(alice, 80)
	}
	var keys []string
	h.Await("a settlement", func() bool {
		keys = server.Client.Keys(t.Context(), "xdplimit:edge:limit:*").Val()
		return len(keys) > 0
	})
	if accounts := server.Client.ZCard(t.Context(), keys[0]).Val(); accounts != 1 {
		t.Errorf("Redis holds %d accounts, want the flooder's alone", accounts)
	}
}

func TestEachNodeHasTheWholeLimitWhileRedisIsFrozen(t *testing.T) {
	t.Parallel()
	server, hosts := joinedFleet(t, twentyADay+`
  - name: steady
    match: {ports: 81}
    limits: {connections: 20/s, burst: 40, shared: true}
    ban: {after: 1, shared: true}
`)
	a, b := hosts[0], hosts[1]
	server.Freeze()
	a.Run("ban", "--fleet", dave.String())
	a.Run("reload")
	awaitDegraded(hosts...)
	for _, h := range hosts {
		if got := h.admits(alice, 80, 30); got != 20 {
			t.Errorf("a degraded node admitted %d, want 20", got)
		}
	}
	// Together this is far over the limit, but no node could know. It must not be held against the source later.
	play(hosts, 5*time.Second, load{carol, 81, [3]float64{18, 18, 18}})
	time.Sleep(1500 * time.Millisecond)

	server.Thaw()
	awaitJoined(hosts...)
	play(hosts, 4*time.Second, load{carol, 81, [3]float64{5, 5, 5}})
	if dropped := total(hosts, "steady", "drop"); dropped > 0 || len(a.bansOf(carol)) > 0 {
		t.Errorf("after the outage, %.0f were refused; bans: %+v", dropped, a.bansOf(carol))
	}
	awaitBanned(dave, hosts...)
	awaitCharged(bob, a, b)
}
