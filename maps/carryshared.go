package maps

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
)

// inheritShared takes guards, watches and the other deadlines over from a shared state of another layout.
func (d *Datapath) inheritShared() error {
	old := d.predecessors(sharedSection)
	if len(old) == 0 || !d.isNew(sharedSection) {
		return nil
	}
	shared, err := old[0].open("shared_state")
	if err != nil {
		return fmt.Errorf("carry the shared state over: %w", err)
	}
	defer shared.close()
	*d.shared.first() = readOld[bpfobj.CSharedState](shared, 0)
	return nil
}

// feignBlindness has the old programs and the new act as if replies left unseen, until restore is called. That must
// happen even after an error.
func (d *Datapath) feignBlindness() (restore func(), err error) {
	flags := []*uint32{&d.shared.first().EgressBlind}
	var views []oldItems
	for _, old := range d.predecessors(sharedSection) {
		var shared oldItems
		if shared, err = old.open("shared_state"); err != nil {
			break
		}
		views = append(views, shared)
		if flag, ok := old.theirs.Structs["shared_state"].Members["egress_blind"]; ok {
			flags = append(flags, (*uint32)(unsafe.Pointer(&shared.items[flag.Offset])))
		}
	}
	before := make([]uint32, len(flags))
	for i, flag := range flags {
		before[i] = atomic.SwapUint32(flag, 1)
	}
	return func() {
		for i, flag := range flags {
			atomic.StoreUint32(flag, before[i])
		}
		for _, shared := range views {
			shared.close()
		}
	}, err
}
