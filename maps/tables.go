package maps

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
	"github.com/xdplimit/xdplimit/policy"
)

// The sections of the datapath's global variables.
const (
	sharedSection       = ".data.shared"
	pacersSection       = ".data.pacers"
	flowsSection        = ".data.flows"
	askersSection       = ".data.askers"
	banHorizonsSection  = ".data.ban_horizons"
	flowHorizonsSection = ".data.flow_horizons"
	firstColumnSection  = ".data.column0"
	traceSection        = ".data.trace"
	policySection       = ".bss"
)

const (
	ways        = int(bpfobj.CTableLayoutTABLE_WAYS)
	setsPerPage = int(bpfobj.CTableLayoutSETS_PER_PAGE)
	// With two slots for each key and a choice of two sets, a full table still has room for next to every key.
	slotsPerKey = 2
)

// A tableSpec describes one of the tables that outlive a program.
type tableSpec struct {
	name    string // in the object, or of a column
	ebpf    *ebpf.MapSpec
	size    uint32   // what it takes from the capacity, or zero
	meaning []string // the C types that give its contents their meaning
}

var (
	slotTypes   = []string{"slot", "table_layout", "timed_layout", "horizon_layout"}
	flowTypes   = append([]string{"flow_detail", "flow_phase", "flow_note", "flow_rank"}, slotTypes...)
	paceTypes   = []string{"pacer", "pace_layout", "bucket_layout"}
	bucketTypes = append(paceTypes, slotTypes...)
	banTypes    = append([]string{"auto_ban", "auto_ban_layout"}, slotTypes...)
)

func setsFor(keys int) uint32 {
	const slotsPerPage = setsPerPage * ways
	return uint32((keys*slotsPerKey + slotsPerPage - 1) / slotsPerPage * setsPerPage)
}

func columnName(column int) string { return fmt.Sprintf("column%d", column) }
func extraName(column int) string  { return fmt.Sprintf("extra%d", column) }

func isWindowColumn(column int) bool {
	return column >= int(bpfobj.CColumnCOLUMN_WINDOWS) && column < int(bpfobj.CColumnCOLUMN_PROVEN)
}

func hasExtra(column int) bool {
	return isWindowColumn(column) || column == int(bpfobj.CColumnCOLUMN_AUTO_BANS)
}

func arraySpec(name string, valueSize, entries uint32) *ebpf.MapSpec {
	return &ebpf.MapSpec{
		Name: name, Type: ebpf.Array, Flags: unix.BPF_F_MMAPABLE, KeySize: 4, ValueSize: valueSize, MaxEntries: entries,
	}
}

func slotsSpec(name string, sets uint32) *ebpf.MapSpec {
	return arraySpec(name, sets*uint32(ways)*sizeOf[bpfobj.CSlot](), 1)
}

func extraSpec(name string, sets uint32) *ebpf.MapSpec {
	return arraySpec(name, sizeOf[bpfobj.CQuarters](), sets*uint32(ways))
}

// tableSpecs lists the tables that a policy needs.
func tableSpecs(object *ebpf.CollectionSpec, capacity policy.Capacity, columns []int) []tableSpec {
	// The object cannot know how many entries some of its maps need.
	declared := func(name string, entries uint32) *ebpf.MapSpec {
		spec := object.Maps[name].Copy()
		spec.MaxEntries = cmp.Or(entries, spec.MaxEntries)
		return spec
	}
	var specs []tableSpec
	add := func(name string, spec *ebpf.MapSpec, size uint32, meaning ...string) {
		specs = append(specs, tableSpec{name, spec, size, meaning})
	}
	fixed := func(name string, entries uint32, meaning ...string) {
		add(name, declared(name, entries), 0, meaning...)
	}

	add(sharedSection, arraySpec("shared", sizeOf[bpfobj.CSharedState](), 1), 0, "shared_state")
	add(pacersSection, arraySpec("pacers", uint32(limitIDs)*sizeOf[bpfobj.CPacer](), 1), 0, paceTypes...)
	fragmentSets := uint32(bpfobj.CFragmentLayoutFRAGMENT_SETS)
	add(bpfobj.CMapFragments, slotsSpec("fragments", fragmentSets), 0, append([]string{"reason"}, slotTypes...)...)
	add(askersSection, slotsSpec("askers", uint32(bpfobj.CAskerLayoutASKER_SETS)), 0, slotTypes...)
	fixed(bpfobj.CMapServedPorts, 1<<16)
	fixed(bpfobj.CMapOverrideFilter, filterWords, "override_layout")
	fixed(bpfobj.CMapCounters, 0, "rule_counters", "verdict", "reason")
	fixed(bpfobj.CMapIncidents, 0, "incident")
	fixed(bpfobj.CMapEvents, 0, "event")
	horizonBytes := uint32(bpfobj.CHorizonLayoutHORIZONS) * sizeOf[uint64]()
	add(banHorizonsSection, arraySpec("ban_horizons", horizonBytes, 1), 0, banTypes...)
	add(flowHorizonsSection, arraySpec("flow_horizons", horizonBytes, 1), 0, flowTypes...)
	if slices.Contains(columns, int(bpfobj.CColumnCOLUMN_USAGE)) {
		fixed(bpfobj.CMapUsage, 0, "usage_key")
	}

	bans, flowSets, sourceSets := uint32(capacity.Bans), setsFor(capacity.Flows), setsFor(capacity.Sources)
	add(bpfobj.CMapOverrides, declared(bpfobj.CMapOverrides, bans), bans, "override_key", "override")
	add(flowsSection, slotsSpec("flows", flowSets), flowSets, flowTypes...)
	add(bpfobj.CMapFlowDetails, declared(bpfobj.CMapFlowDetails, flowSets*uint32(ways)), flowSets, flowTypes...)
	for _, column := range columns {
		meaning := bucketTypes
		if column >= int(bpfobj.CColumnCOLUMN_PROVEN) {
			meaning = banTypes
		}
		add(columnName(column), slotsSpec(columnName(column), sourceSets), sourceSets, meaning...)
		if hasExtra(column) {
			add(extraName(column), extraSpec(extraName(column), sourceSets), sourceSets, meaning...)
		}
	}
	return specs
}

// A pinName is "name-layout-size". The kernel would accept any pinned map of the right size, whatever its fields
// mean, so a table is adopted only under a name that a change to its C types would change.
type pinName string

func (t tableSpec) pinName(types *btf.Spec) (pinName, error) {
	digest := fnv.New32a()
	if t.size == 0 {
		fmt.Fprint(digest, t.ebpf.ValueSize, t.ebpf.MaxEntries)
	}
	for _, name := range t.meaning {
		candidates, err := types.AnyTypesByName(name)
		if err != nil {
			return "", fmt.Errorf("find the C type %s: %w", name, err)
		}
		for _, typ := range candidates {
			describeType(digest, typ)
		}
	}
	return pinName(fmt.Sprintf("%s-%08x-%d", t.ebpf.Name, digest.Sum32(), t.size)), nil
}

// sizeOfTwin reports whether another table differs in its size alone, so that its contents can be carried over.
func (p pinName) sizeOfTwin(other pinName) (uint32, bool) {
	rest, alike := strings.CutPrefix(string(other), string(p[:strings.LastIndex(string(p), "-")+1]))
	size, err := strconv.ParseUint(rest, 10, 32)
	return uint32(size), alike && err == nil && p != other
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
