package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// describeMachine lists, in Markdown, what the figures depend on. Call it before the run loads the machine.
func (b *bench) describeMachine() (string, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return "", fmt.Errorf("describe the machine: %w", err)
	}
	var system unix.Utsname
	cpus, errCPUs := proc.CPUInfo()
	memory, errMemory := proc.Meminfo()
	load, errLoad := proc.LoadAvg()
	version, errVersion := exec.CommandContext(b.ctx, b.executable, "--version").Output()
	if err := errors.Join(errCPUs, errMemory, errLoad, errVersion, unix.Uname(&system)); err != nil {
		return "", fmt.Errorf("describe the machine: %w", err)
	}
	cpu := cpus[0]
	processor := fmt.Sprintf("%s, %d CPUs", cpu.ModelName, len(b.cores))
	if slices.Contains(cpu.Flags, "hypervisor") {
		processor += ", in a virtual machine"
	}
	if first, second := cpus[b.cores[0]], cpus[b.cores[1]]; first.CoreID != "" &&
		first.CoreID == second.CoreID && first.PhysicalID == second.PhysicalID {
		processor += "; the two that were used are threads of one core"
	}
	return "- " + strings.Join([]string{
		"Processor: " + processor,
		"Caches, from the nearest: " + cacheSizes(b.cores[0]),
		fmt.Sprintf("Memory: %.0f GiB", float64(*memory.MemTotalBytes)/(1<<30)),
		"Kernel: Linux " + unix.ByteSliceToString(system.Release[:]) + ", " + runtime.GOARCH,
		"Program: " + strings.TrimSpace(string(version)),
		english.Sprintf("Run: %s, %s of %d packets, from a load average of %.1f",
			time.Now().Format(time.DateOnly), count(b.rounds, "round"), b.packets, load.Load1),
	}, "\n- ") + "\n", nil
}

func cacheSizes(core int) string {
	paths, _ := filepath.Glob(fmt.Sprintf("/sys/devices/system/cpu/cpu%d/cache/index*/size", core)) // a valid pattern
	var sizes []string
	for _, path := range paths {
		if size, err := os.ReadFile(path); err == nil {
			sizes = append(sizes, strings.TrimSpace(string(size)))
		}
	}
	return strings.Join(sizes, ", ")
}
