package agent

import (
	"slices"

	"github.com/xdplimit/xdplimit/internal/lockout"
)

// reachable returns what must not be cut off. If some of it cannot be seen, the rest is still protected.
func (a *Agent) reachable() lockout.Host {
	host, err := lockout.Find()
	a.note(concernLockout, err)
	return host
}

// checkLockout refuses an edition that would cut off a session, unless the one in force was forced to do so already.
func (a *Agent) checkLockout(next *edition) error {
	host := a.reachable()
	if a.current != nil {
		if err := a.checkGuardOf(next, host); err != nil {
			return err
		}
		host.Sessions = slices.DeleteFunc(host.Sessions, func(session lockout.Session) bool {
			alone := lockout.Host{Sessions: []lockout.Session{session}}
			return alone.CheckPolicy(a.current.policy, a.current.lists.Sets()) != nil
		})
	}
	return host.CheckPolicy(next.policy, next.lists.Sets())
}
