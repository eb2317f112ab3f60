package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/xdplimit/xdplimit/client"
)

func newAllow(e *env) *cobra.Command {
	var request client.AllowRequest
	cmd := e.reporting(&cobra.Command{
		Use:     "allow ADDRESS|CIDR...",
		Short:   "Free a source from every list, ban and limit, for a time",
		Long:    "Free a source from every list, ban and limit, for a time. To free it for good, put it in the policy.",
		Example: "  xdplimit allow 198.51.100.7 --for 2h",
		RunE: e.agentAction(func(ctx context.Context, agent *client.Client, args []string) (err error) {
			if len(args) == 0 {
				return usageErrorf("name an address to allow")
			}
			if request.Addresses, err = e.addresses(args, "", true); err != nil {
				return err
			}
			result, err := agent.Allow(ctx, request)
			if err != nil {
				return err
			}
			return report(e, result, func(p *page, result client.AllowResult) {
				if request.End {
					p.linef("Ended %s.", count(result.Ended, "allowance", "allowances"))
				} else {
					p.linef("Allowed %s until %s.", nameAddresses(request.Addresses), moment(result.Expires))
				}
			})
		}),
	})
	termFlag(cmd, &request.For)
	cmd.Flags().BoolVar(&request.End, "end", false, "end the allowance now")
	cmd.MarkFlagsMutuallyExclusive("for", "end")
	return cmd
}
