package maps

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
)

// A moment is a reading of the datapath's two clocks, in nanoseconds. They agree to within a tick.
type moment struct {
	Coarse uint64 `json:"coarse"`
	Fine   uint64 `json:"fine"`
}

// after is the datapath's deadline for a time from now. For no time it is one that has always passed.
func (m moment) after(d time.Duration) uint64 {
	if d <= 0 {
		return 0
	}
	return m.Coarse + uint64(d)
}

// clock reads the time as the datapath sees it.
type clock struct {
	tick     time.Duration
	epoch    moment
	program  *ebpf.Program // nil if the time is injected
	injected atomic.Uint64
}

func newClock(object *ebpf.CollectionSpec, injected bool) (*clock, error) {
	var tick unix.Timespec
	if err := unix.ClockGetres(unix.CLOCK_MONOTONIC_COARSE, &tick); err != nil {
		return nil, fmt.Errorf("read the length of a tick: %w", err)
	}
	c := &clock{tick: time.Duration(tick.Nano())}
	if injected {
		return c, nil
	}
	var err error
	constants := bpfobj.CLoadConstants{TickNs: uint64(c.tick)}
	const function = bpfobj.CProgXdplimitClock
	if c.program, err = loadProgram(object, function, function, constants, nil); err != nil {
		return nil, err
	}
	if c.epoch, err = c.now(); err != nil {
		c.program.Close()
		return nil, err
	}
	return c, nil
}

func (c *clock) now() (moment, error) {
	if c.program == nil {
		t := c.injected.Load()
		return moment{t, t}, nil
	}
	var reading bpfobj.CClockReading
	if err := runRequest(c.program, &reading); err != nil {
		return moment{}, fmt.Errorf("read the datapath's clock: %w", err)
	}
	return moment{reading.Coarse - c.epoch.Coarse, reading.Fine - c.epoch.Fine}, nil
}

func (c *clock) close() error { return c.program.Close() }
