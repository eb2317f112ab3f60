package maps

import (
	"fmt"
	"hash/fnv"
	"io"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
	"github.com/xdplimit/xdplimit/policy"
)

// The sections of the datapath's global variables.
const (
	sharedSection = ".data.shared"
	traceSection  = ".data.trace"
	policySection = ".bss"
)

const (
	ways = int(bpfobj.CTableLayoutTABLE_WAYS)
	// With two slots for each key and a choice of two sets, a full table still has room for next to every key.
	slotsPerKey = 2
)

// A tableSpec describes one of the tables that outlive a program.
type tableSpec struct {
	name    string // in the object, or of a column
	ebpf    *ebpf.MapSpec
	meaning []string // the C types that give its contents their meaning
}

var (
	slotTypes   = []string{"slot", "table_layout", "timed_layout"}
	flowTypes   = append([]string{"flow_detail", "flow_phase", "flow_note", "flow_rank"}, slotTypes...)
	paceTypes   = []string{"pacer", "pace_layout", "bucket_layout"}
	bucketTypes = append(paceTypes, slotTypes...)
	banTypes    = append([]string{"auto_ban", "auto_ban_layout"}, slotTypes...)
)

func setsFor(keys int) uint32 { return uint32((keys*slotsPerKey + ways - 1) / ways) }

func columnName(column int) string { return fmt.Sprintf("column%d", column) }
func extraName(column int) string  { return fmt.Sprintf("extra%d", column) }

func isWindowColumn(column int) bool {
	return column >= int(bpfobj.CColumnCOLUMN_WINDOWS) && column < int(bpfobj.CColumnCOLUMN_PROVEN)
}

func hasExtra(column int) bool {
	return isWindowColumn(column) || column == int(bpfobj.CColumnCOLUMN_AUTO_BANS)
}

func arraySpec(name string, valueSize, entries uint32) *ebpf.MapSpec {
	return &ebpf.MapSpec{Name: name, Type: ebpf.Array, Flags: unix.BPF_F_MMAPABLE, KeySize: 4, ValueSize: valueSize, MaxEntries: entries}
}

func slotsSpec(name string, sets uint32) *ebpf.MapSpec {
	return arraySpec(name, sets*uint32(ways)*sizeOf[bpfobj.CSlot](), 1)
}

func extraSpec(name string, sets uint32) *ebpf.MapSpec {
	return arraySpec(name, sizeOf[bpfobj.CQuarters](), sets*uint32(ways))
}

// tableSpecs lists the tables that a policy needs.
func tableSpecs(object *ebpf.CollectionSpec, capacity policy.Capacity, columns []int) []tableSpec {
	sized := func(name string, entries uint32, meaning ...string) tableSpec {
		spec := object.Maps[name].Copy()
		if entries > 0 {
			spec.MaxEntries = entries
		}
		return tableSpec{name, spec, meaning}
	}
	flowSets := setsFor(capacity.Flows)
	specs := []tableSpec{
		{sharedSection, arraySpec("shared", sizeOf[bpfobj.CSharedState](), 1), []string{"shared_state"}},
		{bpfobj.CMapFlows, slotsSpec(bpfobj.CMapFlows, flowSets), flowTypes},
		{bpfobj.CMapFragments, slotsSpec(bpfobj.CMapFragments, uint32(bpfobj.CFragmentLayoutFRAGMENT_SETS)), append([]string{"reason"}, slotTypes...)},
		sized(bpfobj.CMapFlowDetails, flowSets*uint32(ways), flowTypes...),
		sized(bpfobj.CMapServedPorts, 1<<16),
		sized(bpfobj.CMapPacers, uint32(limitIDs), paceTypes...),
		sized(bpfobj.CMapOverrides, uint32(capacity.Bans), "override_key", "override"),
		sized(bpfobj.CMapOverrideFilter, filterWords, "override_layout"),
		sized(bpfobj.CMapCounters, 0, "rule_counters", "verdict", "reason"),
		sized(bpfobj.CMapIncidents, 0, "incident"),
		sized(bpfobj.CMapEvents, 0, "event"),
	}
	for _, column := range columns {
		if column == int(bpfobj.CColumnCOLUMN_USAGE) {
			specs = append(specs, sized(bpfobj.CMapUsage, 0, "usage_key"))
		}
		meaning := bucketTypes
		if column >= int(bpfobj.CColumnCOLUMN_PROVEN) {
			meaning = banTypes
		}
		specs = append(specs, tableSpec{columnName(column), slotsSpec(columnName(column), setsFor(capacity.Sources)), meaning})
		if hasExtra(column) {
			specs = append(specs, tableSpec{extraName(column), extraSpec(extraName(column), setsFor(capacity.Sources)), meaning})
		}
	}
	return specs
}

// pinName is "name-layout-size". The kernel would accept any pinned map of the right size, whatever its fields mean, so
// a table is adopted only under a name that a change to its C types would change.
func (t tableSpec) pinName(types *btf.Spec) (string, error) {
	digest := fnv.New32a()
	for _, name := range t.meaning {
		candidates, err := types.AnyTypesByName(name)
		if err != nil {
			return "", fmt.Errorf("find the C type %s: %w", name, err)
		}
		for _, typ := range candidates {
			describeType(digest, typ)
		}
	}
	size := uint64(t.ebpf.MaxEntries) * uint64(max(1, t.ebpf.ValueSize))
	return fmt.Sprintf("%s-%08x-%d", t.ebpf.Name, digest.Sum32(), size), nil
}

// differsInSizeOnly reports whether one table's contents can be carried over to the other.
func differsInSizeOnly(pin, other string) bool {
	return pin != other && strings.HasPrefix(other, pin[:strings.LastIndex(pin, "-")+1])
}

func describeType(w io.Writer, typ btf.Type) {
	switch t := btf.UnderlyingType(typ).(type) {
	case *btf.Struct:
		describeMembers(w, t.Members)
	case *btf.Union:
		describeMembers(w, t.Members)
	case *btf.Array:
		fmt.Fprint(w, t.Nelems)
		describeType(w, t.Type)
	case *btf.Enum:
		fmt.Fprint(w, t.Size, t.Values)
	case *btf.Int:
		fmt.Fprint(w, t.Size, t.Encoding)
	}
}

func describeMembers(w io.Writer, members []btf.Member) {
	for _, member := range members {
		fmt.Fprint(w, member.Name, member.Offset)
		describeType(w, member.Type)
	}
}
