package policywatch

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestEachChangeIsReportedOnceItHasSettled(t *testing.T) {
	dir := t.TempDir()
	write := func(name, text string) {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	w := New(filepath.Join(dir, "policy.yaml"))
	polls := func(after string, want ...bool) {
		t.Helper()
		var got []bool
		for range want {
			got = append(got, w.Poll())
		}
		if !slices.Equal(got, want) {
			t.Errorf("after %s: got %v, want %v", after, got, want)
		}
	}

	polls("no change", false, false)
	write("policy.yaml", "block: {file")
	polls("half of a policy", false)
	write("policy.yaml", "block: {file: a.txt}")
	polls("the rest of it", false, true, false, false)
	write("a.txt", "192.0.2.1")
	polls("the missing list", false, true, false)
	write("policy.yaml", "rules: []")
	polls("a policy without lists", false, true, false)
	write("a.txt", "192.0.2.100")
	polls("a list that is no longer named", false, false)
}
