package agent

import (
	"sync"
	"sync/atomic"

	"github.com/xdplimit/xdplimit/maps"
)

// A tally reads the kernel's counters outside of any turn, and never waits: while the datapath is being swapped, it
// gives the reading from just before.
type tally struct {
	mu    sync.RWMutex
	state *maps.State // nil while it has no datapath
	last  atomic.Pointer[[]maps.Counter]
}

// read returns a slice that the caller must not change.
func (t *tally) read() ([]maps.Counter, error) {
	if t.mu.TryRLock() {
		defer t.mu.RUnlock()
		if err := t.refresh(); err != nil {
			return nil, err
		}
	}
	return *t.last.Load(), nil
}

func (t *tally) refresh() error {
	if t.state == nil {
		return errStopped
	}
	counters, err := t.state.Counters()
	if err == nil {
		t.last.Store(&counters)
	}
	return err
}

// aside keeps readers off the state while commit gives it a new datapath.
func (t *tally) aside(state *maps.State, commit func() error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	_ = t.refresh() // an older reading will do
	if err := commit(); err != nil {
		return err
	}
	t.state = state
	if t.refresh() != nil {
		t.last.CompareAndSwap(nil, new([]maps.Counter))
	}
	return nil
}

func (t *tally) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.state = nil
}
