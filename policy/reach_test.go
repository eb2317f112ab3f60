package policy

import (
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// withMatches returns a policy whose rule rN is on line N+3.
func withMatches(matches ...string) []byte {
	text := "groups: {office: 192.0.2.0/24, feed: {file: a}, other: {file: b}}\nrules:\n"
	for i, match := range matches {
		text += fmt.Sprintf("- {name: r%d, match: {%s}, action: drop}\n", i, match)
	}
	return []byte(text)
}

func TestHiddenRules(t *testing.T) {
	for _, matches := range [][]string{
		{"", "protocol: gre"},
		{"protocol: icmp", "protocol: 58"},
		{"ports: 1-100", "protocol: tcp, ports: 80, source_ports: 5"},
		{"protocol: tcp", "protocol: udp", "ports: 53"},
		{"ports: 0-79", "ports: 80-65535", "protocol: udp"},
		{"from: office", "from: 192.0.2.7"},
		{"to: 192.0.2.0/25", "to: 192.0.2.128/25", "to: office"},
		{"from: [feed, other]", "from: feed, ports: 1"},
		{"from: [0.0.0.0/0, ::/0]", ""},
	} {
		_, err := Parse(testPath, withMatches(matches...))
		wantFault(t, err, len(matches)+2, `can never match: all of its packets go to "r0" (line 3)`)
	}
	_, err := Parse(testPath, withMatches("ports: 1", "ports: 2", "ports: 3", "ports: [1, 3]"))
	wantFault(t, err, 6, `go to "r0" (line 3) or "r2" (line 5);`)
}

func TestReachableRules(t *testing.T) {
	for _, matches := range [][]string{
		{"ports: 0-65535", ""},
		{"ports: 1-65535", "protocol: tcp"},
		{"ports: 80", "source_ports: 80"},
		{"from: office", "to: office"},
		{"from: 192.0.2.0/25", "from: office"},
		{"from: feed", "from: other"},
		{"from: feed", "from: [feed, office]"},
		{"from: 0.0.0.0/0", ""},
	} {
		parse(t, string(withMatches(matches...)))
	}
}

// On a grid small enough to try every packet, a rule is refused exactly if no packet reaches it.
func TestHiddenRulesAgainstEveryPacket(t *testing.T) {
	const side = 3
	rapid.Check(t, func(t *rapid.T) {
		var matches []string
		var taken [side][side][side]bool
		for reached := true; reached; {
			var low, high [3]int
			for i := range low {
				low[i] = rapid.IntRange(0, side-1).Draw(t, "low")
				high[i] = rapid.IntRange(low[i], side-1).Draw(t, "high")
			}
			matches = append(matches, fmt.Sprintf("ports: %d-%d, source_ports: %d-%d, from: 192.0.2.%d-192.0.2.%d",
				low[0], high[0], low[1], high[1], low[2], high[2]))
			reached = false
			for x := low[0]; x <= high[0]; x++ {
				for y := low[1]; y <= high[1]; y++ {
					for z := low[2]; z <= high[2]; z++ {
						reached = reached || !taken[x][y][z]
						taken[x][y][z] = true
					}
				}
			}
		}
		_, err := Parse(testPath, withMatches(matches...))
		want := fmt.Sprintf(`rule "r%d" can never match`, len(matches)-1)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Fatalf("got %v, want %s", err, want)
		}
	})
}
