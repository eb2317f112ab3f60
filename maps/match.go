package maps

import (
	"math"
	"slices"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
	"github.com/xdplimit/xdplimit/policy"
)

// matchTables say, for each value of a packet's field, which rules it leaves in the running.
type matchTables struct {
	ports, sourcePorts []bpfobj.CRuleMask
	classes            []bpfobj.CAddressClass
}

func include(mask *bpfobj.CRuleMask, rule int) { mask.Words[rule/64] |= 1 << (rule % 64) }

// compileMatches fills in the fields of out that select a rule. listClasses has, for each class of addresses, the
// indexes in p.Lists of the lists that hold them.
func compileMatches(out *bpfobj.CCompiledPolicy, p *policy.Policy, r *registry, listClasses [][]int) matchTables {
	var ports, sourcePorts [][]policy.PortRange
	for i, rule := range p.Rules {
		ports, sourcePorts = append(ports, rule.Match.Ports), append(sourcePorts, rule.Match.SourcePorts)
		out.Slots[i] = uint16(r.Rules[i+1].Slot)
		for protocol := range out.ByProtocol {
			if rule.Match.HasProtocol(policy.Protocol(protocol)) {
				include(&out.ByProtocol[protocol], i)
			}
		}
		if slices.ContainsFunc(rule.Match.Protocols, func(p policy.Protocol) bool { return p != policy.TCP }) {
			namePorts(out, rule.Match.Ports)
		}
	}
	return matchTables{
		ports:       compilePorts(&out.ByPort, ports),
		sourcePorts: compilePorts(&out.BySourcePort, sourcePorts),
		classes:     compileClasses(p, listClasses),
	}
}

func namePorts(out *bpfobj.CCompiledPolicy, ranges []policy.PortRange) {
	for _, r := range ranges {
		for port := int(r.First); port <= int(r.Last); port++ {
			out.NamedPorts[port/8] |= 1 << (port % 8)
		}
	}
}

// compilePorts sweeps the ports once, and returns a mask for each run of them that the same rules match.
func compilePorts(index *[1 << 16]uint16, rules [][]policy.PortRange) []bpfobj.CRuleMask {
	type edge struct{ port, rule, step int }
	var edges []edge
	for i, ranges := range rules {
		if len(ranges) == 0 {
			ranges = []policy.PortRange{{Last: math.MaxUint16}}
		}
		for _, r := range ranges {
			edges = append(edges, edge{int(r.First), i, 1}, edge{int(r.Last) + 1, i, -1})
		}
	}
	slices.SortFunc(edges, func(a, b edge) int { return a.port - b.port })

	var masks []bpfobj.CRuleMask
	var mask bpfobj.CRuleMask
	depth := make([]int, len(rules))
	for port := range index {
		for ; len(edges) > 0 && edges[0].port == port; edges = edges[1:] {
			rule := edges[0].rule
			mask.Words[rule/64] &^= 1 << (rule % 64)
			if depth[rule] += edges[0].step; depth[rule] > 0 {
				include(&mask, rule)
			}
		}
		if port == 0 || mask != masks[len(masks)-1] {
			masks = append(masks, mask)
		}
		index[port] = uint16(len(masks) - 1)
	}
	return masks
}

func compileClasses(p *policy.Policy, listClasses [][]int) []bpfobj.CAddressClass {
	// What membership of each list adds. The nil list stands for rules that name none.
	effects := map[*policy.AddressList]*bpfobj.CAddressClass{nil: {}}
	for _, list := range p.Lists {
		effects[list] = &bpfobj.CAddressClass{Allow: list == p.Allow, Block: list == p.Block}
	}
	orAny := func(lists []*policy.AddressList) []*policy.AddressList {
		if len(lists) == 0 {
			return []*policy.AddressList{nil}
		}
		return lists
	}
	for i, rule := range p.Rules {
		for _, list := range orAny(rule.Match.From) {
			include(&effects[list].From, i)
		}
		for _, list := range orAny(rule.Match.To) {
			include(&effects[list].To, i)
		}
	}

	classes := make([]bpfobj.CAddressClass, len(listClasses))
	for i, lists := range listClasses {
		class := *effects[nil]
		for _, list := range lists {
			effect := effects[p.Lists[list]]
			class.Allow, class.Block = class.Allow || effect.Allow, class.Block || effect.Block
			for w := range class.From.Words {
				class.From.Words[w] |= effect.From.Words[w]
				class.To.Words[w] |= effect.To.Words[w]
			}
		}
		classes[i] = class
	}
	return classes
}
