package agent

import (
	"errors"
	"os"

	"github.com/xdplimit/xdplimit/maps"
	"github.com/xdplimit/xdplimit/policy"
)

var banMessages = map[maps.EventKind]string{
	maps.EventAutoBan:     "banned automatically",
	maps.EventObservedBan: "would have banned automatically",
}

// followEvents logs the bans that the kernel makes, in the background, until the agent stops.
func (a *Agent) followEvents() {
	events, err := a.state.Events()
	if err != nil {
		a.log.Error("automatic bans will not be logged", "error", err)
		return
	}
	a.events = events
	go func() {
		if err := a.logEvents(events); !errors.Is(err, os.ErrClosed) {
			a.log.Error("automatic bans are no longer logged", "error", err)
		}
	}()
}

func (a *Agent) logEvents(events *maps.EventReader) error {
	for {
		event, err := events.Read()
		if err != nil {
			return err
		}
		a.offerToFleet(event)
		if message, isBan := banMessages[event.Kind]; isBan {
			a.log.Info(message,
				"address", event.Remote.Addr().String(), "rule", event.Rule, "for", policy.FormatDuration(event.BanFor))
		}
	}
}
