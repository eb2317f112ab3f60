package agent

import (
	"slices"

	"github.com/xdplimit/xdplimit/policy"
)

// logHowToEnforce speaks up for a file, such as the packaged one, whose limits all rehearse.
func (a *Agent) logHowToEnforce() {
	var limits []policy.Limit
	for _, rule := range a.current.policy.Rules {
		limits = append(limits, rule.Limits...)
	}
	if len(limits) > 0 && !slices.ContainsFunc(limits, func(l policy.Limit) bool { return !l.Observe }) {
		a.log.Warn("the limits only observe: see what they would drop with `xdplimit status`; "+
			"to enforce them, remove `observe: true` from the file and run `xdplimit reload`", "file", a.cfg.PolicyFile)
	}
}
