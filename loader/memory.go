package loader

import (
	"errors"
	"fmt"
	"strconv"
	"time"
)

// memory is what a selection depends on besides the host's present state. It is kept in notes, so
// a restart selects what the agent before it did.
type memory struct {
	bearers map[string]int // the interface that last bore each selected name
	// routeLost holds the interfaces selected for a default route: when it moved elsewhere, or zero.
	routeLost map[int]time.Time
}

func newMemory() memory { return memory{bearers: map[string]int{}, routeLost: map[int]time.Time{}} }

func recall(pins *pinDir) (memory, error) {
	m := newMemory()
	names, namesErr := pins.keys(nameNote)
	for _, key := range names {
		var index int
		var name string
		if _, err := fmt.Sscanf(key, "%d-%x", &index, &name); err == nil {
			m.bearers[name] = index
		}
	}
	routed, routedErr := pins.keys(routeNote)
	for _, key := range routed {
		if index, err := strconv.Atoi(key); err == nil {
			m.routeLost[index] = time.Time{}
		}
	}
	return m, errors.Join(namesErr, routedErr)
}

func (m memory) save(pins *pinDir) error {
	var names, routed []string
	for name, index := range m.bearers {
		names = append(names, fmt.Sprintf("%d-%x", index, name))
	}
	for index := range m.routeLost {
		routed = append(routed, strconv.Itoa(index))
	}
	return errors.Join(pins.setNotes(nameNote, names), pins.setNotes(routeNote, routed))
}
