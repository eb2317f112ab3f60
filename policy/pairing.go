package policy

import "slices"

// likenesses are the ways in which a limit can resemble an earlier one, the closest first.
var likenesses = []func(a, b Limit) bool{
	func(a, b Limit) bool { return a == b },
	Limit.SameAmounts,
	func(a, b Limit) bool { return a.Observe == b.Observe && a.Rate == b.Rate },
	func(a, b Limit) bool { return a.Observe == b.Observe && a.Rate.Period == b.Rate.Period },
	func(a, b Limit) bool { return a.Observe == b.Observe },
	func(Limit, Limit) bool { return true },
}

// SameAmounts reports whether two limits have the same rate and burst.
func (l Limit) SameAmounts(other Limit) bool { return l.Rate == other.Rate && l.Burst == other.Burst }

// PairLimits finds what each of a rule's limits was before a change: an element of before, or nil. Only limits that
// related accepts can pair up, and each does so once. The most alike go first, so order only breaks ties.
func PairLimits[Old any](limits []Limit, before []Old, limitOf func(Old) Limit, related func(a, b Limit) bool) []*Old {
	paired := make([]*Old, len(limits))
	for _, alike := range likenesses {
		for i, limit := range limits {
			for j := range before {
				old := limitOf(before[j])
				if paired[i] == nil && !slices.Contains(paired, &before[j]) && related(limit, old) && alike(limit, old) {
					paired[i] = &before[j]
				}
			}
		}
	}
	return paired
}
