package main

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"github.com/xdplimit/xdplimit/client"
)

func newFlows(e *env) *cobra.Command {
	return e.reporting(&cobra.Command{
		Use:   "flows",
		Short: "List the connections that the filter knows",
		Args:  noArguments,
		RunE: e.agentAction(func(ctx context.Context, agent *client.Client, _ []string) error {
			return flowTable.report(e, agent.Flows(ctx))
		}),
	})
}

var flowTable = table[client.Flow]{
	header: []string{"PROTOCOL", "LOCAL", "REMOTE", "OPENED BY", "STATE", "AGE", "EXPIRES IN"},
	empty:  "No connections.",
	cells: func(flow client.Flow) []string {
		opener := "remote"
		if flow.Outbound {
			opener = "local"
		}
		return []string{
			flow.Protocol, flow.Local.String(), flow.Remote.String(), opener, flow.State,
			seconds(time.Duration(flow.Age)), seconds(time.Duration(flow.ExpiresIn)),
		}
	},
}
