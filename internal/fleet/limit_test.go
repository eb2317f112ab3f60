package fleet

import (
	"testing"
	"time"

	"github.com/xdplimit/xdplimit/policy"
)

func TestWhatAWindowIsChargedTo(t *testing.T) {
	hourly := sharedLimit{Limit: policy.Limit{
		Algorithm: policy.SlidingWindow, Rate: policy.Rate{Count: 600, Period: time.Hour}, Burst: 600,
	}}
	const step = 24
	for name, c := range map[string]struct {
		balance
		want uint64
	}{
		"room for a step on each node":    {balance{owed: 528, counted: 528, recent: 528, coming: 48}, 0},
		"room for part of a step":         {balance{owed: 540, counted: 540, recent: 540, coming: 48}, 588},
		"the others will fill it":         {balance{owed: 552, counted: 552, recent: 552, coming: 48}, 600},
		"alone":                           {balance{owed: 552, counted: 552, recent: 552}, 0},
		"a slow flood":                    {balance{owed: 200, counted: 552, recent: 552, coming: 48}, 600},
		"in debt from earlier windows":    {balance{owed: 700, counted: 24, recent: 24}, 600},
		"a fair burst on many nodes":      {balance{owed: 470, counted: 470, recent: 470, coming: 456}, 0},
		"fair bursts a window apart":      {balance{owed: 330, counted: 570, recent: 330, coming: 48}, 0},
		"steady, and counted in steps":    {balance{owed: 60, counted: 624, recent: 504, coming: 48}, 0},
		"steady, and just over the limit": {balance{owed: 130, counted: 624, recent: 480}, 600},
	} {
		if got := hourly.windowTarget(c.balance, step, time.Second); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}
