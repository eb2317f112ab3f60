package maps

import (
	"slices"

	"github.com/xdplimit/xdplimit/maps/addrtable"
	"github.com/xdplimit/xdplimit/policy/addrset"
)

// compiledLists is an address table with the sets that it was made of, so that a reload can tell that it still fits.
type compiledLists struct {
	sets  []*addrset.Set
	table *addrtable.Table
}

// listsFor returns the State's own table if the sets are unchanged.
func (s *State) listsFor(sets []*addrset.Set) (*compiledLists, error) {
	same := func(a, b *addrset.Set) bool { return a == b || a.Equal(b) }
	if s.lists != nil && slices.EqualFunc(s.lists.sets, sets, same) {
		s.lists.sets = sets // lets go of equal copies
		return s.lists, nil
	}
	table, err := addrtable.Compile(sets)
	if err != nil {
		return nil, err
	}
	return &compiledLists{sets, table}, nil
}

func (l *compiledLists) close() error {
	if l == nil {
		return nil
	}
	return l.table.Close()
}
