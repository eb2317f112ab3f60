package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/xdplimit/xdplimit/client"
)

func newConfirm(e *env) *cobra.Command {
	return e.reporting(&cobra.Command{
		Use:   "confirm",
		Short: "Keep the policy that reload --revert-after put on trial",
		Args:  noArguments,
		RunE: e.agentAction(func(ctx context.Context, agent *client.Client, _ []string) error {
			kept, err := agent.Confirm(ctx)
			if err != nil {
				return err
			}
			return report(e, kept, func(p *page, kept client.Policy) {
				p.linef("Confirmed.")
				describePolicy(p, kept)
			})
		}),
	})
}
