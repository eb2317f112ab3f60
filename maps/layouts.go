package maps

import (
	"fmt"
	"maps"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"

	"github.com/xdplimit/xdplimit/maps/layout"
)

// A meaning names the C types that give a table's contents their meaning. Tables that only make sense together share one.
type meaning string

const (
	plainWords   meaning = ""
	sharedTypes  meaning = "shared_state"
	counterTypes meaning = "rule_counters verdict reason incident"
	eventTypes   meaning = "event"
	usageTypes   meaning = "usage_key"
	bansTypes    meaning = "override_key override override_layout"

	slotTypes     meaning = "slot table_layout timed_layout horizon_layout"
	fragmentTypes         = slotTypes + " verdict reason"
	flowTypes             = slotTypes + " flow_detail flow_phase flow_note flow_rank"
	limitTypes            = slotTypes + " pacer quarters pace_layout bucket_layout window_layout"
	autoBanTypes          = slotTypes + " auto_ban auto_ban_layout"
)

// adaptableConstants may differ between the table that is carried over and the new one. Any other constant says what a
// state word or a tag means, so a table with another value of it is of no use.
var adaptableConstants = []string{
	"TABLE_WAYS", "SETS_PER_PAGE", "HORIZONS", "PACERS", "OVERRIDE_MARKS", "TOKEN_SHIFT", "BYTE_SHIFT",
}

// layouts are known by their digests.
type layouts map[string]layout.Layout

func (l layouts) equal(other layouts) bool {
	return maps.EqualFunc(l, other, func(_, _ layout.Layout) bool { return true })
}

func (l layouts) with(others layouts) layouts {
	all := maps.Clone(l)
	maps.Copy(all, others)
	return all
}

// describeLayouts returns the object's layouts, and the digest of each meaning's.
func describeLayouts(types *btf.Spec) (layouts, map[meaning]string, error) {
	all, digests := layouts{}, map[meaning]string{}
	for _, m := range []meaning{
		plainWords, sharedTypes, counterTypes, eventTypes, usageTypes, bansTypes,
		slotTypes, fragmentTypes, flowTypes, limitTypes, autoBanTypes,
	} {
		described, err := layout.Describe(types, strings.Fields(string(m))...)
		if err != nil {
			return nil, nil, err
		}
		digests[m] = described.Digest()
		all[digests[m]] = described
	}
	return all, digests, nil
}

// A pinName is "name-digest-size". The kernel would accept any pinned map of the right size, whatever its fields mean, so
// a table is adopted as it is only under a name that a change to its layout would change.
type pinName string

func newPinName(name, digest string, size uint32) pinName {
	return pinName(fmt.Sprintf("%s-%s-%d", name, digest, size))
}

func (p pinName) parts() (name, digest, size string) {
	name, rest, _ := strings.Cut(string(p), "-")
	digest, size, _ = strings.Cut(rest, "-")
	return name, digest, size
}

// A predecessor is a table that one of another size or layout replaces.
type predecessor struct {
	*ebpf.Map
	digest, size string
	theirs, ours layout.Layout
}

// conversion turns the predecessor's values of a C struct into ours.
func (p predecessor) conversion(name string) layout.Conversion {
	return layout.Convert(p.theirs.Structs[name], p.ours.Structs[name])
}

// predecessors are those of a table whose contents can be carried over. There are two only after a crash in mid-swap.
func (d *Datapath) predecessors(table string) (found []predecessor) {
	pin, ok := d.pinNames[table]
	if !ok {
		return nil
	}
	name, digest, _ := pin.parts()
	for other, old := range d.state.tables {
		otherName, otherDigest, size := other.parts()
		theirs, described := d.inherited[otherDigest]
		ours := d.state.layouts[digest]
		if otherName == name && other != pin && described && theirs.Agrees(ours, adaptableConstants...) {
			found = append(found, predecessor{old, otherDigest, size, theirs, ours})
		}
	}
	return found
}

// oldItems are the structs that a predecessor holds, in its memory.
type oldItems struct {
	view[byte]
	conversion layout.Conversion
	stride     int
}

func (p predecessor) open(name string) (oldItems, error) {
	memory, err := openView[byte](p.Map)
	size := p.theirs.Structs[name].Size
	if p.MaxEntries() > 1 {
		size = valueStride(p.Map)
	}
	return oldItems{memory, p.conversion(name), size}, err
}

func (o oldItems) count() int      { return len(o.items) / o.stride }
func (o oldItems) at(i int) []byte { return o.items[i*o.stride:][:o.stride] }

func readOld[T any](o oldItems, i int) T { return layout.Read[T](o.conversion, o.at(i)) }
