package policy

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"
)

const aFleet = "fleet: {redis: \"redis://redis.example\"}\n"

func TestFleet(t *testing.T) {
	equal(t, *parse(t, aFleet).Fleet, Fleet{Name: "default", Sync: time.Second, Addresses: []string{"redis.example:6379"}})
	equal(t, *parse(t, `
fleet:
  redis: ["rediss://edge@a.example/2", "rediss://edge@[2001:db8::1]:5000/2"]
  sentinel: {master: main, user: watch, password_file: /s.pass}
  password_file: /r.pass
  ca_file: /ca.pem
  cert_file: /node.pem
  key_file: /node.key
  name: edge
  sync: 500ms
`).Fleet, Fleet{
		Name: "edge", Sync: 500 * time.Millisecond, Addresses: []string{"a.example:26379", "[2001:db8::1]:5000"},
		Database: 2, Login: Login{User: "edge", PasswordFile: "/r.pass"},
		Sentinel: &Sentinel{Master: "main", Login: Login{User: "watch", PasswordFile: "/s.pass"}},
		TLS:      true, CAFile: "/ca.pem", CertFile: "/node.pem", KeyFile: "/node.key",
	})
}

func TestFleetFaults(t *testing.T) {
	for _, c := range []struct {
		text  string
		line  int
		words string
	}{
		{"fleet: {name: edge}", 1, "names no server"},
		{"fleet: {redis: redis.example}", 1, "malformed"},
		{`fleet: {redis: "redis://a:0"}`, 1, "port"},
		{`fleet: {redis: "redis://a/one"}`, 1, "no database number"},
		{`fleet: {redis: ["redis://a", "redis://b"]}`, 1, "sentinel: {master: NAME}"},
		{`fleet: {redis: ["redis://a", "rediss://b"], sentinel: {master: m}}`, 1, "differ"},
		{`fleet: {redis: "redis://a", sentinel: {user: u}}`, 1, "names no master"},
		{`fleet: {redis: "redis://:p@a", password_file: p}`, 1, "a password too"},
		{`fleet: {redis: "redis://a", ca_file: ca.pem}`, 1, "rediss://"},
		{`fleet: {redis: "rediss://a", cert_file: c.pem}`, 1, "go together"},
		{`fleet: {redis: "redis://a", name: "a b"}`, 1, "cannot be a name"},
		{`fleet: {redis: "redis://a", sync: 1ms}`, 1, "100ms"},
		{withLimit("packets: 1/s,\n shared: true"), 2, "there is no fleet"},
		{withBan("after: 1,\n shared: true"), 2, "there is no fleet"},
		{aFleet + withLimit("concurrent: 5, shared: true"), 2, "concurrent cannot be shared"},
		{aFleet + withLimit("packets: 5/500ms, algorithm: sliding-window, shared: true"), 2, "shorter than"},
	} {
		_, err := Parse(testPath, []byte(c.text))
		wantFault(t, err, c.line, c.words)
	}
}

func TestFleetShowsNoPassword(t *testing.T) {
	f := parse(t, `fleet: {redis: "redis://u:hunter2@a"}`).Fleet
	equal(t, string(f.Login.Password), "hunter2")
	asJSON, err := json.Marshal(f)
	shown := fmt.Sprintf("%v %#v %s %v %s", *f, *f, asJSON, err, f.Describe())
	for _, keys := range []string{
		`redis: "redis://u:hunter2/x@a"`, `redis: "redis://u:1/hunter2@a"`, `redis: "redis://u:1#hunter2@a"`,
		`redis: "redis://a?password=hunter2"`, `redis: "redis://u:hunter2%@a"`, `redis: "redis://a", password: hunter2`,
	} {
		if _, err = Parse(testPath, []byte("fleet: {"+keys+"}")); err == nil {
			t.Fatalf("%s is accepted", keys)
		}
		shown += err.Error()
	}
	if strings.Contains(shown, "hunter2") {
		t.Error(shown)
	}
}

func TestDescribeShared(t *testing.T) {
	p := parse(t, withRule("limits: {packets: 1/s, shared: true}, ban: {after: 1, max: 10min, shared: true}")+"\n"+aFleet)
	equal(t, p.Rules[0].Limits[0].String(), "packets 1/s, burst 1, per source, shared")
	lines := p.Rules[0].Describe()
	equal(t, []string{lines[1], lines[4]}, []string{
		"Allows each source (IPv4 /32, IPv6 /64), across the fleet, 1 packet at once, then 1/s: at most 61 in any 1min.",
		"Bans a source from this rule on every node for 10min after 1 refusal within 1min.",
	})
	equal(t, []bool{p.SharesLimits(), p.SharesBans("a"), p.SharesBans("b")}, []bool{true, true, false})
	equal(t, parse(t, aFleet+withLimit("packets: 1/s, shared: true, observe: true")).SharesLimits(), false)
}
