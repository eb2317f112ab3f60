package maps

import (
	"fmt"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// A view is an array map's memory. Unlike ebpf.Memory it allows atomic access, and can be unmapped at once, so that a
// large table counts toward the agent's size only while it is read.
type view[T any] struct {
	items  []T
	memory []byte
}

func openView[T any](array *ebpf.Map) (view[T], error) {
	size := int(array.ValueSize()) * int(array.MaxEntries())
	memory, err := unix.Mmap(array.FD(), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return view[T]{}, fmt.Errorf("map %v into memory: %w", array, err)
	}
	first := (*T)(unsafe.Pointer(&memory[0]))
	return view[T]{unsafe.Slice(first, size/int(unsafe.Sizeof(*first))), memory}, nil
}

func (v view[T]) first() *T { return &v.items[0] }

func (v view[T]) close() {
	if v.memory != nil {
		_ = unix.Munmap(v.memory) // fails only for memory that is not mapped
	}
}

// withView runs use on the array's memory.
func withView[T any](array *ebpf.Map, use func([]T)) error {
	v, err := openView[T](array)
	if err != nil {
		return err
	}
	defer v.close()
	use(v.items)
	return nil
}

func sizeOf[T any]() uint32 { return uint32(unsafe.Sizeof(*new(T))) }
