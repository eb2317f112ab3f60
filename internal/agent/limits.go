package agent

import (
	"github.com/xdplimit/xdplimit/client"
	"github.com/xdplimit/xdplimit/maps"
)

// SetLimit gives a limit a new rate, and returns its rule's limits.
func (a *Agent) SetLimit(request client.SetLimitRequest) ([]client.Limit, error) {
	return command(a, "limit set", func() ([]client.Limit, error) {
		limits, err := a.limitsOf(request.Rule)
		if err != nil {
			return nil, err
		}
		number := request.Number
		if number == 0 && len(limits) == 1 {
			number = 1
		}
		if number < 1 || number > len(limits) {
			return nil, client.Errorf(client.Invalid,
				"say which limit of rule %q to set, with --limit and a number from 1 to %d: `xdplimit status` lists them",
				request.Rule, len(limits))
		}
		limit, err := limits[number-1].Configured.WithRate(request.Rate, request.Burst)
		if err != nil {
			return nil, err
		}
		if err := a.changeLimits(func() error { return a.state.SetLimit(request.Rule, number, limit) }); err != nil {
			return nil, err
		}
		a.log.Info("limit set", "rule", request.Rule, "number", number, "limit", limit.String())
		limits, err = a.limitsOf(request.Rule)
		return describeLimits(limits), err
	})
}

// ResetLimits returns a rule's limits to the policy's, and returns them.
func (a *Agent) ResetLimits(request client.ResetLimitsRequest) ([]client.Limit, error) {
	return command(a, "limit reset", func() ([]client.Limit, error) {
		if _, err := a.limitsOf(request.Rule); err != nil {
			return nil, err
		}
		if err := a.changeLimits(func() error { return a.state.ResetLimits(request.Rule) }); err != nil {
			return nil, err
		}
		a.log.Info("limits reset", "rule", request.Rule)
		limits, err := a.limitsOf(request.Rule)
		return describeLimits(limits), err
	})
}

func (a *Agent) limitsOf(rule string) ([]maps.LimitState, error) {
	var limits []maps.LimitState
	for _, limit := range a.state.Limits() {
		if limit.Rule == rule {
			limits = append(limits, limit)
		}
	}
	if len(limits) == 0 {
		return nil, client.Errorf(client.Invalid,
			"no rule with limits is named %q: `xdplimit status` lists those that there are", rule)
	}
	return limits, nil
}

func describeLimits(limits []maps.LimitState) []client.Limit {
	described := make([]client.Limit, len(limits))
	for i, l := range limits {
		described[i] = client.Limit{
			Rule: l.Rule, Number: l.Number, Overridden: l.Overridden, Scale: l.Scale,
			Configured: l.Configured.String(), Effective: l.Effective.String(),
		}
	}
	return described
}
