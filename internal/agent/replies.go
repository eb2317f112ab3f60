package agent

import (
	"errors"
	"fmt"
	"strings"

	"github.com/xdplimit/xdplimit/loader"
	"github.com/xdplimit/xdplimit/maps"
)

// A firewall leaves SYNs unanswered too. So once an answer has been seen, only a long run without one counts.
const (
	unansweredAtFirst = 1
	unansweredLater   = 200
)

// replyWatch tells from the datapath's counts whether the host's answers to SYNs go unseen.
type replyWatch struct {
	last           maps.Health
	passedAtAnswer uint64
	blind          bool // as the datapath was last told
}

// silent takes a reading. It judges only the SYNs of the reading before, which have had time for an answer.
func (w *replyWatch) silent(now maps.Health) bool {
	before := w.last
	w.last = now
	if now.SYNsAnswered != before.SYNsAnswered || now.SYNsPassed < before.SYNsPassed {
		w.passedAtAnswer = now.SYNsPassed
		return false
	}
	unanswered := before.SYNsPassed - w.passedAtAnswer
	return unanswered >= unansweredLater || unanswered >= unansweredAtFirst && now.SYNsAnswered == 0
}

// startOver forgets the SYNs so far, whose answers left before more interfaces were watched.
func (w *replyWatch) startOver(now maps.Health) { w.last, w.passedAtAnswer = now, now.SYNsPassed }

// watchReplies makes the datapath careful while replies may leave unseen: it then asks the host's sockets before it
// refuses a packet of a connection that it does not know.
func (a *Agent) watchReplies() {
	health, err := a.state.Health()
	if err != nil {
		a.note(concernReplies, fmt.Errorf("cannot tell whether replies are seen: %w", err))
		return
	}
	cause := whyUnseen(a.loader.Status(), a.replies.silent(health))
	a.replies.blind = cause != nil
	a.state.SetEgressBlind(a.replies.blind)
	a.note(concernReplies, cause)
}

func whyUnseen(status loader.Status, silent bool) error {
	for _, iface := range status.Interfaces {
		if iface.EgressGap != "" {
			return fmt.Errorf("replies leave by %s unseen: %s", iface.Name, iface.EgressGap)
		}
	}
	if exits := strings.Join(status.UnwatchedExits, ", "); exits != "" {
		return fmt.Errorf("replies may leave by %s unseen: add `egress: [%s]` to the policy", exits, exits)
	}
	if silent {
		return errors.New("SYNs pass, but no answer is seen: unless a firewall drops them, " +
			"name the interface that replies leave by under `egress` in the policy")
	}
	return nil
}
