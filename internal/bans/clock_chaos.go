//go:build chaos

package bans

import (
	"os"
	"path/filepath"
	"time"
)

// The chaos test steps the wall clock by writing a duration into a file beside the agent's socket. No release has this.
func init() {
	path := filepath.Join(filepath.Dir(os.Getenv("XDPLIMIT_SOCKET")), "clock-offset")
	wallClock = func() time.Time {
		text, _ := os.ReadFile(path) // no file is no offset
		offset, _ := time.ParseDuration(string(text))
		return time.Now().Add(offset)
	}
}
