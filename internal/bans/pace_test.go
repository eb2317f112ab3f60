package bans

import (
	"testing"
	"time"

	"github.com/xdplimit/xdplimit/maps"
	"github.com/xdplimit/xdplimit/policy"
)

// crowdedKernel has more automatic bans than a test could earn in good time, and counts its readings.
type crowdedKernel struct {
	Kernel
	bans     []maps.AutoBan
	readings int
}

func (k *crowdedKernel) AutoBans() []maps.AutoBan {
	k.readings++
	return k.bans
}

func TestManyAutomaticBansAreSavedLessOften(t *testing.T) {
	r := smallRig(t)
	kernel := &crowdedKernel{Kernel: r.kernel}
	for _, source := range scattered(25_000) {
		kernel.bans = append(kernel.bans,
			maps.AutoBan{Source: source, Rule: "web", Scope: policy.ScopeRule, Level: 1, Remaining: time.Hour})
	}
	r.kernel = kernel
	for range 4 {
		r.run(saveInterval)
	}
	wantEqual(t, kernel.readings, 2)
	wantEqual(t, len(r.stored().AutoBans), len(kernel.bans))
}
