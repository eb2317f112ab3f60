package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/xdplimit/xdplimit/client"
	"github.com/xdplimit/xdplimit/loader"
)

type detachReport struct {
	StoppedAgent bool `json:"stopped_agent"`
}

func newDetach(e *env) *cobra.Command {
	return e.reporting(&cobra.Command{
		Use:   "detach",
		Short: "Remove all filtering, with or without an agent",
		Long:  "Remove all filtering. A running agent exits. Stored bans stay stored, and hold again after the next run.",
		Args:  noArguments,
		RunE: e.agentAction(func(ctx context.Context, agent *client.Client, _ []string) error {
			ctx, cancel := withPatience(ctx, detachPatience)
			defer cancel()
			err := agent.Detach(ctx)
			result := detachReport{StoppedAgent: err == nil}
			if errors.Is(err, client.ErrNoAgent) {
				err = loader.Detach(e.pinDir)
			}
			if errors.Is(err, loader.ErrLocked) {
				err = fmt.Errorf("an agent holds %s, but none listens on %s: name its socket with --socket, or stop it first",
					e.pinDir, e.socket)
			}
			if err != nil {
				return err
			}
			return report(e, result, func(p *page, result detachReport) {
				if result.StoppedAgent {
					p.linef("The agent has stopped.")
				}
				p.linef("Nothing is filtered any more.")
			})
		}),
	})
}
