package replay

import (
	"math"
	"time"

	"github.com/xdplimit/xdplimit/maps"
	"github.com/xdplimit/xdplimit/policy"
)

const never = time.Duration(math.MaxInt64)

// banWatch finds every automatic ban once. The ring of events may lose some, so it reads the kernel's table, just
// before the oldest ban that it has not seen could end.
type banWatch struct {
	state    *maps.State
	shortest time.Duration // of the policy's bans

	now, collected, due time.Duration
	found               []datedBan
}

type datedBan struct {
	maps.AutoBan

	at time.Duration
}

func newBanWatch(state *maps.State, p *policy.Policy) banWatch {
	w := banWatch{state: state, shortest: never, collected: -1, due: never}
	for _, rule := range p.Rules {
		if rule.Ban != nil {
			w.shortest = min(w.shortest, rule.Ban.For)
		}
	}
	return w
}

// mayHaveBanned notes a refusal of the kind that can earn a ban.
func (w *banWatch) mayHaveBanned() {
	if w.due == never && w.shortest != never {
		w.due = w.now + w.shortest
	}
}

// beforeMoveTo must come before each move of the datapath's clock.
func (w *banWatch) beforeMoveTo(next time.Duration) {
	if next >= w.due {
		w.collect()
	}
	w.now = next
}

func (w *banWatch) collect() {
	for _, ban := range w.state.AutoBans() {
		if at := w.now - ban.Age; at > w.collected {
			w.found = append(w.found, datedBan{ban, at})
		}
	}
	w.collected, w.due = w.now, never
}

// take returns the bans that were collected since the last call.
func (w *banWatch) take() []datedBan {
	found := w.found
	w.found = nil
	return found
}
