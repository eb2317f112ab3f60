package client

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
)

// answering returns a client of a server that gives one answer to everything.
func answering(t *testing.T, status int, body string) *Client {
	t.Helper()
	socket := filepath.Join(t.TempDir(), "sock")
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	server := &httptest.Server{Listener: listener, Config: &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(status)
			_, _ = io.WriteString(w, body)
		}),
	}}
	server.Start()
	t.Cleanup(server.Close)
	return New(socket)
}

func TestCutOffListingEndsInAnError(t *testing.T) {
	const whole = `[{"address":"192.0.2.1"},{"address":"192.0.2.2"}]`
	for length := range len(whole) + 1 {
		var last error
		for _, err := range answering(t, http.StatusOK, whole[:length]).Bans(t.Context()) {
			last = err
		}
		if cut := length < len(whole); cut != (last != nil) {
			t.Errorf("%s ended in %v", whole[:length], last)
		}
	}
}

func TestNoAgent(t *testing.T) {
	if _, err := New(filepath.Join(t.TempDir(), "sock")).Status(t.Context()); !errors.Is(err, ErrNoAgent) {
		t.Errorf("got %v, want ErrNoAgent", err)
	}
}

func TestAgentOfAnotherVersion(t *testing.T) {
	_, err := answering(t, http.StatusNotFound, "404 page not found").Confirm(t.Context())
	if err == nil || !strings.Contains(err.Error(), "another version") {
		t.Errorf("got %v", err)
	}
}
