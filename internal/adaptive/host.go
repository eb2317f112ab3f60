package adaptive

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/procfs"

	"github.com/xdplimit/xdplimit/policy"
)

// hostSource reads a signal of the host from the proc filesystem at mount.
func hostSource(kind policy.SignalKind, mount string) source {
	proc, err := procfs.NewFS(mount)
	switch {
	case err != nil:
		return func(context.Context) (float64, error) { return 0, err }
	case kind == policy.CPU:
		return sinceLast(func() (timesSpent, error) { return cpuTimes(proc) })
	case kind == policy.Pressure:
		start := time.Now()
		return sinceLast(func() (timesSpent, error) { return stallTimes(proc, time.Since(start)) })
	}
	return func(context.Context) (float64, error) { return memoryInUse(proc) }
}

func memoryInUse(proc procfs.FS) (float64, error) {
	memory, err := proc.Meminfo()
	if err != nil {
		return 0, err
	}
	if memory.MemAvailable == nil || memory.MemTotal == nil {
		return 0, errors.New("/proc/meminfo does not say how much memory is available")
	}
	return 1 - float64(*memory.MemAvailable)/float64(*memory.MemTotal), nil
}

// timesSpent holds seconds that only grow: parts of a whole.
type timesSpent struct {
	parts []float64
	whole float64
}

// sinceLast makes a source of the largest part's share of the time since the sample before.
func sinceLast(sample func() (timesSpent, error)) source {
	last, _ := sample() // if it fails, so does the first reading
	return func(context.Context) (share float64, err error) {
		before := last
		if last, err = sample(); err != nil {
			return 0, err
		}
		if before.parts == nil || last.whole <= before.whole {
			return 0, errors.New("there is no earlier sample to compare with")
		}
		for i, part := range last.parts {
			share = max(share, (part-before.parts[i])/(last.whole-before.whole))
		}
		return min(share, 1), nil
	}
}

// cpuTimes counts stolen time as busy: the server cannot have it either.
func cpuTimes(proc procfs.FS) (timesSpent, error) {
	stat, err := proc.Stat()
	if err != nil {
		return timesSpent{}, err
	}
	cpu := stat.CPUTotal
	busy := cpu.User + cpu.Nice + cpu.System + cpu.IRQ + cpu.SoftIRQ + cpu.Steal
	return timesSpent{[]float64{busy}, busy + cpu.Idle + cpu.Iowait}, nil
}

func stallTimes(proc procfs.FS, elapsed time.Duration) (timesSpent, error) {
	times := timesSpent{whole: elapsed.Seconds()}
	for _, resource := range []string{"cpu", "memory", "io"} {
		stalls, err := proc.PSIStatsForResource(resource)
		if err != nil || stalls.Some == nil {
			return timesSpent{}, fmt.Errorf("the kernel reports no %s pressure: boot it with psi=1", resource)
		}
		times.parts = append(times.parts, float64(stalls.Some.Total)/1e6)
	}
	return times, nil
}
