package capture

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
)

// Summary describes what has been read of a capture.
type Summary struct {
	Packets  uint64 `json:"packets"`
	Outgoing uint64 `json:"outgoing"`

	// The timestamps of the first and the last packet.
	Start time.Time `json:"start,omitzero"`
	End   time.Time `json:"end,omitzero"`

	Hosts      []string `json:"hosts"`
	HostsBasis Basis    `json:"hosts_basis"`

	Incomplete string   `json:"incomplete,omitempty"` // why the capture was not read to its end
	Warnings   []string `json:"warnings"`
}

// Summary describes the windows that have been yielded.
func (r *Reader) Summary() Summary {
	s := Summary{
		Packets: r.packets, Outgoing: r.outgoing, Start: printable(r.clock.first), End: printable(r.clock.last),
		Warnings: []string{},
	}
	s.Hosts, s.HostsBasis = r.hosts.describe()
	if r.end != nil && !errors.Is(r.end, io.EOF) {
		s.Incomplete = r.end.Error()
	}
	s.Warn(r.headless, "Packets cut inside their headers", "Their verdicts mean little: capture with `-s 128` or more")
	s.Warn(r.merged, "Incoming frames over 1,522 bytes",
		"Each counts as one packet; if offloading merged them, a limit on packets will see more")
	s.Warn(r.local, "Packets from the host to itself", "They count as incoming, but never cross a network interface")
	s.Warn(r.unhosted, "Packets neither from nor to the host", "They count as incoming: add a --host if one is missing")
	s.Warn(r.clock.stepsBack, "Steps back in time of over a second", "The clock went on from where it was")
	if len(r.hosts.inferred) == maxHosts {
		s.Warnings = append(s.Warnings, "The host has too many addresses to infer: give its prefixes with --host.")
	}
	return s
}

// Warn adds a warning about things that were counted, if there were any.
func (s *Summary) Warn(count uint64, things, advice string) {
	if count > 0 {
		s.Warnings = append(s.Warnings, fmt.Sprintf("%s: %d. %s.", things, count, advice))
	}
}

// printable leaves out a timestamp that RFC 3339 cannot express.
func printable(t time.Time) time.Time {
	if t.Year() < 0 || t.Year() > 9999 {
		return time.Time{}
	}
	return t
}

// Describe says in a few sentences what was read, and who was taken for the host.
func (s *Summary) Describe() []string {
	read := fmt.Sprintf("Packets read: %d", s.Packets)
	if !s.Start.IsZero() {
		read += fmt.Sprintf(", from %s to %s UTC", s.Start.Format(time.DateTime), s.End.Format(time.DateTime))
	}
	lines := []string{read + ".", s.describeHosts()}
	if s.Incomplete != "" {
		lines = append(lines, fmt.Sprintf("This is the result so far: %s.", s.Incomplete))
	}
	return lines
}

func (s *Summary) describeHosts() string {
	const shown = 8
	if len(s.Hosts) == 0 {
		return "No address was taken as the host's; name it with --host."
	}
	names := strings.Join(s.Hosts[:min(len(s.Hosts), shown)], ", ")
	if len(s.Hosts) > shown {
		names += fmt.Sprintf(" and %d more", len(s.Hosts)-shown)
	}
	return fmt.Sprintf("Taken as the host: %s (%s).", names, map[Basis]string{
		Given:    "from --host",
		Marked:   "from the directions in the capture",
		Inferred: "inferred; if that is wrong, use --host",
	}[s.HostsBasis])
}
