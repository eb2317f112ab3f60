package maps

import (
	"iter"
	"time"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
)

// Flow is a connection that the datapath follows.
type Flow struct {
	Connection
	State          string // "opening", "established" or "closing" for TCP, "active" for the rest
	Age, ExpiresIn time.Duration
}

// Seed records the connections that the host already has. Flows that are known keep their state.
//
// Call it before attaching, so that their first packets are known, and again afterwards. Only then do they count as
// open for long, since one that ended in between ended unseen.
func (s *State) Seed(connections []Connection) error {
	requests := make([]bpfobj.CSeedRequest, len(connections))
	for i, c := range connections {
		requests[i] = bpfobj.CSeedRequest{
			Tuple: toTuple(c), Outbound: c.Outbound, HostFin: c.Closing, Watched: len(s.current.hooked) > 0,
		}
	}
	return ask(s.current, variant{function: bpfobj.CProgXdplimitSeed}, requests...)
}

// Flows yields the open connections, in no order. A flow of one unanswered packet is not among them. It yields nothing
// if the tables cannot be mapped into memory.
func (s *State) Flows() iter.Seq[Flow] {
	return func(yield func(Flow) bool) {
		now, err := s.clock.now()
		if err != nil {
			return
		}
		_ = withView(s.current.maps[flowsSection], func(slots []bpfobj.CSlot) {
			_ = withView(s.current.maps[bpfobj.CMapFlowDetails], func(details []bpfobj.CFlowDetail) {
				for i := range slots {
					if flow, ok := readFlow(&slots[i], &details[i], now); ok && !yield(flow) {
						return
					}
				}
			})
		})
	}
}

func isClosedFlow(state timed) bool { return state.rank() == uint64(bpfobj.CFlowRankRANK_CLOSED) }

func readFlow(slot *bpfobj.CSlot, shared *bpfobj.CFlowDetail, now moment) (Flow, bool) {
	state, live := liveState(slot, now)
	note := bpfobj.CFlowNote(state.note())
	phase := bpfobj.CFlowPhase(note & bpfobj.CFlowNoteFLOW_PHASE)
	if !live || note&bpfobj.CFlowNoteFLOW_DESCRIBED == 0 || isClosedFlow(state) {
		return Flow{}, false
	}
	detail := *shared
	flow := Flow{
		Connection: fromTuple(detail.Tuple), State: "active",
		Age:       max(0, time.Duration(now.Coarse)-time.Duration(detail.Opened)*time.Second).Truncate(time.Second),
		ExpiresIn: time.Duration(state.expiry() - now.Coarse),
	}
	flow.Outbound = note&bpfobj.CFlowNoteFLOW_OUTBOUND != 0
	switch {
	case detail.HostFin || detail.PeerFin:
		flow.State = "closing"
	case phase == bpfobj.CFlowPhaseFLOW_ESTABLISHED:
		flow.State = "established"
	case phase == bpfobj.CFlowPhaseFLOW_HALF_OPEN || phase == bpfobj.CFlowPhaseFLOW_UNCONFIRMED:
		flow.State = "opening"
	}
	return flow, true
}
