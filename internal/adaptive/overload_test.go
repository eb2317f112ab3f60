package adaptive_test

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/xdplimit/xdplimit/client"
	"github.com/xdplimit/xdplimit/internal/testprom"
)

var plotFile = flag.String("plot", "", "where TestOverload draws its run, as SVG")

const (
	capacity   = 100 // requests a second
	configured = 3 * capacity
	target     = 0.3 // seconds

	// The run, in seconds.
	overloadStart = 2
	overloadEnd   = overloadStart + 30
	longestRun    = overloadEnd + 60

	overloadPolicy = `
  - name: web
    match: {protocol: tcp, ports: 80}
    limits: {connections: %d/s, per: rule}
    adapt:
      signal: {prometheus: %q, query: "histogram_quantile(0.99, rate(request_seconds_bucket[2s]))"}
      target: %g
      controller: %s
      every: 1s`
)

// A slowServer starts one request in each slot of time, and the others queue. It only sleeps, so its capacity does
// not depend on the machine.
type slowServer struct {
	latency prometheus.Histogram

	mu       sync.Mutex
	nextSlot time.Time
}

func (s *slowServer) ServeHTTP(http.ResponseWriter, *http.Request) {
	const work = 50 * time.Millisecond
	arrived := time.Now()
	s.mu.Lock()
	wait := max(s.nextSlot.Sub(arrived), 0)
	s.nextSlot = arrived.Add(wait + time.Second/capacity)
	s.mu.Unlock()
	time.Sleep(wait + work)
	s.latency.Observe(time.Since(arrived).Seconds())
}

// A second is what happened in one second of a run.
type second struct {
	offered, served float64
	limit, p99      float64 // at its end, as the agent has them
	state           client.AdaptiveState
}

// TestOverload offers a real server three times its capacity, behind the real agent and a real Prometheus.
func TestOverload(t *testing.T) {
	t.Parallel()
	runs := []run{{controller: "aimd"}, {controller: "pid"}}
	var all sync.WaitGroup
	for i := range runs {
		all.Go(func() { // they mostly wait, so they need not queue for a core as parallel tests would
			t.Run(runs[i].controller, func(t *testing.T) {
				runs[i].seconds = overload(t, runs[i].controller)
				runs[i].check(t)
			})
		})
	}
	all.Wait()
	if *plotFile != "" && !t.Failed() {
		must(t, os.WriteFile(*plotFile, plot(runs), 0o644))
	}
}

func overload(t *testing.T, controller string) (seconds []second) {
	t.Helper()
	server := &slowServer{latency: prometheus.NewHistogram(prometheus.HistogramOpts{
		Name: "request_seconds", Buckets: prometheus.ExponentialBucketsRange(0.05, 20, 60),
	})}
	registry := prometheus.NewRegistry()
	registry.MustRegister(server.latency)
	l := newLab(t, server)
	exporter := netip.MustParseAddrPort("127.0.0.1:8080")
	l.serve(exporter, promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	l.start(overloadPolicy, configured, testprom.URL, target, controller)
	testprom.Start(t, l.pair.Server, testprom.Config{Jobs: map[string]netip.AddrPort{"web": exporter}})

	var requests sync.WaitGroup
	defer requests.Wait()
	var served atomic.Int64
	start := time.Now()
	for n := 0; n < longestRun && (n <= overloadEnd || seconds[n-1].state != client.Active); n++ {
		offered := capacity / 2
		if overloadStart <= n && n < overloadEnd {
			offered = 3 * capacity
		}
		for i := range offered {
			time.Sleep(time.Until(start.Add(time.Duration(n*offered+i+1) * time.Second / time.Duration(offered))))
			requests.Go(func() {
				if l.request() {
					served.Add(1)
				}
			})
		}
		rule := l.rule()
		s := second{offered: float64(offered), served: float64(served.Swap(0)), limit: rule.Scale * configured}
		if s.state = rule.State; rule.Signals[0].Value != nil {
			s.p99 = *rule.Signals[0].Value
		}
		seconds = append(seconds, s)
	}
	return seconds
}

// request is that of a client who gives up before it would send a second SYN, and then waits long for the answer.
func (l *lab) request() (served bool) {
	ctx, cancel := context.WithTimeout(l.t.Context(), 900*time.Millisecond)
	defer cancel()
	conn, err := l.pair.Client.DialTCP(ctx, netip.Addr{}, web)
	if err != nil {
		return false
	}
	defer conn.Close()
	defer time.AfterFunc(15*time.Second, func() { conn.Close() }).Stop()
	fmt.Fprint(conn, "GET / HTTP/1.0\r\n\r\n")
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
}

type run struct {
	controller string
	seconds    []second
}

func (r run) check(t *testing.T) {
	t.Helper()
	defer func() {
		if t.Failed() {
			t.Logf("%+v", r.seconds)
		}
	}()
	overloaded := r.seconds[overloadStart:overloadEnd]
	worst := slices.MaxFunc(overloaded, func(a, b second) int { return int(1000 * (a.p99 - b.p99)) })
	peak := slices.Index(overloaded, worst)
	fall := slices.IndexFunc(overloaded[peak:], func(s second) bool { return 0 < s.p99 && s.p99 <= target })
	back := peak + fall + 1
	if worst.p99 < 3*target || fall < 0 || back > 30 {
		t.Fatalf("P99 should have risen far over its target, and been back under it within 30 s")
	}

	// A queue keeps the server busy by itself. The controller has to once that is gone.
	whole, settled := throughput(overloaded), throughput(overloaded[len(overloaded)-5:])
	t.Logf("P99 peaked at %.1f s, and was under target after %d s. Throughput was %.0f%% of capacity, and %.0f%% in "+
		"the last 5 s. The limit was whole %d s after the overload.",
		worst.p99, back, 100*whole, 100*settled, len(r.seconds)-overloadEnd)
	if whole < 0.8 {
		t.Error("throughput should have been over 80% of capacity")
	}
	if settled < 0.6 { // one stall of the machine costs a cut
		t.Error("the limit should have climbed back towards capacity")
	}
	if last := r.seconds[len(r.seconds)-1]; last.limit != configured || last.p99 > target {
		t.Error("the limit should have recovered")
	}
}

func throughput(seconds []second) (share float64) {
	for _, s := range seconds {
		share += s.served / capacity / float64(len(seconds))
	}
	return share
}
