package main

import (
	"context"
	"os/signal"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplimit/xdplimit/internal/policywatch"
)

// policyChanges delivers a value whenever the policy's files have changed, until ctx ends.
func policyChanges(ctx context.Context, file string) <-chan struct{} {
	watch, changes := policywatch.New(file), make(chan struct{}, 1)
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(time.Second):
			}
			if len(changes) == 0 && watch.Poll() {
				changes <- struct{}{}
			}
		}
	}()
	return changes
}

// endBySIGTERM lets systemd tell a stray SIGTERM, after which it must restart the agent, from a detach.
// Elsewhere it does nothing.
func (e *env) endBySIGTERM() error {
	if e.getenv("NOTIFY_SOCKET") == "" {
		return nil
	}
	signal.Reset(unix.SIGTERM)
	runtime.LockOSThread() // a signal to this very thread arrives before the call returns
	return unix.Tgkill(unix.Getpid(), unix.Gettid(), unix.SIGTERM)
}
