package main

import (
	"bytes"
	"cmp"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
)

var (
	noFilter = filter{"no filter", func(*lab) error { return nil }}
	textbook = filter{"textbook limiter", installTextbook}
)

//go:embed baseline/baseline.c
var textbookSource []byte

var compileTextbook = sync.OnceValues(func() (*ebpf.CollectionSpec, error) {
	args := []string{"-O2", "-g", "-target", "bpf", "-mcpu=v3", "-x", "c", "-c", "-", "-o", "-"}
	architectures, _ := filepath.Glob("/usr/include/*-linux-gnu") // the pattern is valid
	for _, headers := range architectures {
		args = append(args, "-I"+headers)
	}
	cmd := exec.Command(cmp.Or(os.Getenv("CLANG"), "clang-19"), args...)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(textbookSource), os.Stderr
	object, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("compile it: %w", err)
	}
	return ebpf.LoadCollectionSpecFromReader(bytes.NewReader(object))
})

func installTextbook(l *lab) error {
	spec, err := compileTextbook()
	if err != nil {
		return err
	}
	collection, err := ebpf.NewCollection(spec)
	if err != nil {
		return fmt.Errorf("load it: %w", err)
	}
	l.onClose(collection.Close)
	return l.attachXDP(collection.Programs["baseline"])
}

func (l *lab) attachXDP(program *ebpf.Program) error {
	return l.attach(func(ifindex int) (link.Link, error) {
		return link.AttachXDP(link.XDPOptions{Program: program, Interface: ifindex, Flags: link.XDPDriverMode})
	})
}

func (l *lab) attach(attach func(ifindex int) (link.Link, error)) error {
	return l.Server.Do(func() error {
		attached, err := attach(l.link.Attrs().Index)
		if err != nil {
			return fmt.Errorf("attach it: %w", err)
		}
		l.onClose(func() { attached.Close() })
		return nil
	})
}
