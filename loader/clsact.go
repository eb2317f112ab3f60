package loader

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const filterName = "xdplimit"

// errIngressQdisc is the one obstacle that an interface is watched in spite of: the qdisc is not
// ours to replace, and an egress filter added under it would silently land on ingress.
var errIngressQdisc = errors.New("its `ingress` qdisc has no egress side; replace that qdisc with `clsact`")

// filter is a tc filter under a clsact qdisc, for kernels without tcx. The qdisc keeps it alive.
type filter struct {
	at       place
	handle   uint32
	priority uint16
}

func attachFilter(pins *pinDir, dev *device, at point, prog *ebpf.Program) (holder, error) {
	if dev.qdisc == "ingress" && at == tcEgress {
		return nil, errIngressQdisc
	}
	if dev.qdisc == "" {
		if err := addQdisc(pins, dev.index); err != nil {
			return nil, err
		}
		dev.qdisc = "clsact"
	}
	f := &filter{at: place{dev.index, at}, handle: pins.filterHandle()}
	others, err := listFilters(f.at)
	if err != nil {
		return nil, err
	}
	f.priority = firstPriority(others)
	if err := netlink.FilterAdd(f.request(prog.FD())); err != nil {
		return nil, fmt.Errorf("add a tc filter: %w", err)
	}
	return f, nil
}

// firstPriority is the earliest that our filter can have. It can share one with BPF filters for
// all protocols, among which the newest runs first.
func firstPriority(others []netlink.Filter) uint16 {
	priority := uint16(1)
	for slices.ContainsFunc(others, func(f netlink.Filter) bool {
		return f.Attrs().Priority == priority && (f.Type() != "bpf" || f.Attrs().Protocol != unix.ETH_P_ALL)
	}) {
		priority++
	}
	return priority
}

func (p point) filterParent() uint32 {
	if p == tcEgress {
		return netlink.HANDLE_MIN_EGRESS
	}
	return netlink.HANDLE_MIN_INGRESS
}

func (f *filter) request(programFD int) *netlink.BpfFilter {
	return &netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: f.at.index,
			Parent:    f.at.point.filterParent(),
			Handle:    f.handle,
			Priority:  f.priority,
			Protocol:  unix.ETH_P_ALL,
		},
		Fd:           programFD,
		Name:         filterName,
		DirectAction: true,
	}
}

func listFilters(at place) ([]netlink.Filter, error) {
	filters, err := wholeDump(func() ([]netlink.Filter, error) {
		return netlink.FilterList(linkHandle(at.index), at.point.filterParent())
	})
	if err != nil {
		return nil, fmt.Errorf("list tc filters: %w", err)
	}
	return filters, nil
}

// find returns the kernel's record of the filter, or nil.
func (f *filter) find() (*netlink.BpfFilter, error) {
	filters, err := listFilters(f.at)
	for _, found := range filters {
		if bpf, ok := found.(*netlink.BpfFilter); ok && bpf.Handle == f.handle && bpf.Name == filterName {
			return bpf, nil
		}
	}
	return nil, err
}

func (f *filter) running() (ebpf.ProgramID, error) {
	found, err := f.find()
	if found == nil {
		return 0, err
	}
	return ebpf.ProgramID(found.Id), nil
}

func (f *filter) swap(prog *ebpf.Program) error { return netlink.FilterReplace(f.request(prog.FD())) }

func (f *filter) remove() error {
	if found, err := f.find(); found == nil {
		return err
	}
	return unlessGone(netlink.FilterDel(f.request(-1)))
}

func (*filter) pinned() bool { return true }
func (*filter) pin() error   { return nil }
func (*filter) close()       {}

func adoptFilters(pins *pinDir, into map[place]*attachment) error {
	qdiscs, err := filterQdiscs()
	if err != nil {
		return err
	}
	for index, kind := range qdiscs {
		for _, at := range filterPoints(kind) {
			f := &filter{at: place{index, at}, handle: pins.filterHandle()}
			found, err := f.find()
			if err != nil {
				return err
			}
			if found != nil {
				f.priority = found.Priority
				into[f.at] = &attachment{f, ebpf.ProgramID(found.Id)}
			}
		}
	}
	return nil
}

// filterPoints lists the sides that a kind of qdisc has.
func filterPoints(qdiscKind string) []point {
	return map[string][]point{"clsact": {tcIngress, tcEgress}, "ingress": {tcIngress}}[qdiscKind]
}

// filterQdiscs returns, by interface index, the kind of each qdisc that holds ingress filters.
func filterQdiscs() (map[int]string, error) {
	qdiscs, err := wholeDump(func() ([]netlink.Qdisc, error) { return netlink.QdiscList(nil) })
	if err != nil {
		return nil, fmt.Errorf("list qdiscs: %w", err)
	}
	kinds := map[int]string{}
	for _, qdisc := range qdiscs {
		if qdisc.Attrs().Parent == netlink.HANDLE_CLSACT {
			kinds[qdisc.Attrs().LinkIndex] = qdisc.Type()
		}
	}
	return kinds, nil
}

func clsactOf(index int) netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: index,
		Handle:    netlink.MakeHandle(0xffff, 0),
		Parent:    netlink.HANDLE_CLSACT,
	}}
}

// addQdisc writes its note first, so that no crash leaves a qdisc that nobody owns.
func addQdisc(pins *pinDir, index int) error {
	key := strconv.Itoa(index)
	if err := pins.note(qdiscNote, key); err != nil {
		return err
	}
	if err := netlink.QdiscAdd(clsactOf(index)); err != nil {
		return errors.Join(fmt.Errorf("add a clsact qdisc: %w", err), os.Remove(pins.path(qdiscNote, key)))
	}
	return nil
}

// removeIdleQdiscs removes the qdiscs that we added and that hold no filter, ours or another's.
func removeIdleQdiscs(pins *pinDir) error {
	keys, err := pins.keys(qdiscNote)
	if err != nil || len(keys) == 0 {
		return err
	}
	qdiscs, err := filterQdiscs()
	if err != nil {
		return err
	}
	var inUse []string
	for index, kind := range qdiscs {
		key := strconv.Itoa(index)
		if kind != "clsact" || !slices.Contains(keys, key) {
			continue
		}
		in, inErr := listFilters(place{index, tcIngress})
		out, outErr := listFilters(place{index, tcEgress})
		if err := errors.Join(inErr, outErr); err != nil {
			return err
		}
		if len(in)+len(out) > 0 {
			inUse = append(inUse, key)
		} else if err := unlessGone(netlink.QdiscDel(clsactOf(index))); err != nil {
			return fmt.Errorf("remove the clsact qdisc of interface %d: %w", index, err)
		}
	}
	return pins.keepOnly(qdiscNote, inUse)
}
