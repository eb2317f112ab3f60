package heavy

import (
	"container/heap"
	"net/netip"

	"github.com/xdplimit/xdplimit/client"
	"github.com/xdplimit/xdplimit/maps"
)

// places bounds a sketch. A sender with more than this share of the packets is sure to have one, and its count
// falls short by no more than that share.
const places = 1024

// A sketch is a Space-Saving summary: a newcomer takes the place of the lightest sender, and inherits its rank.
type sketch struct {
	byPrefix map[netip.Prefix]*sender
	lightest senders
}

type sender struct {
	prefix netip.Prefix
	rank   float64 // its packets, and those of all that had its place before
	index  int     // in the heap

	// Since it took its place.
	traffic client.Rates
	samples int
	example Sample
}

func (s *sketch) add(prefix netip.Prefix, sample Sample, traffic client.Rates) {
	holder := s.byPrefix[prefix]
	if holder == nil {
		holder = s.admit(prefix)
	}
	holder.rank += traffic.Packets()
	holder.traffic = holder.traffic.Plus(1, traffic)
	if holder.samples++; holder.traffic.Refused == 0 || sample.Verdict != maps.Pass {
		holder.example = sample
	}
	heap.Fix(&s.lightest, holder.index)
}

func (s *sketch) admit(prefix netip.Prefix) *sender {
	if s.byPrefix == nil {
		s.byPrefix = map[netip.Prefix]*sender{}
	}
	var place *sender
	if len(s.lightest) < places {
		place = new(sender)
		heap.Push(&s.lightest, place)
	} else {
		place = s.lightest[0]
		delete(s.byPrefix, place.prefix)
	}
	*place = sender{prefix: prefix, rank: place.rank, index: place.index}
	s.byPrefix[prefix] = place
	return place
}

// senders is a heap that only grows.
type senders []*sender

func (s senders) Len() int           { return len(s) }
func (s senders) Less(i, j int) bool { return s[i].rank < s[j].rank }
func (senders) Pop() any             { panic("a sketch gives up no place") }

func (s senders) Swap(i, j int) {
	s[i], s[j] = s[j], s[i]
	s[i].index, s[j].index = i, j
}

func (s *senders) Push(item any) {
	place, _ := item.(*sender)
	place.index = len(*s)
	*s = append(*s, place)
}
