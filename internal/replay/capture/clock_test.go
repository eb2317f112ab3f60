package capture

import (
	"slices"
	"testing"
	"time"
)

func TestClock(t *testing.T) {
	const year = 365 * 24 * 3600 * 1000
	for name, test := range map[string]struct{ stamps, want []int64 }{ // in milliseconds
		"reordered":        {[]int64{0, 500, 490, 510}, []int64{0, 500, 500, 510}},
		"clock set back":   {[]int64{0, 9000, 4000, 6000, 9500, 12000}, []int64{0, 9000, 9000, 11000, 11000, 13500}},
		"set back, dense":  {[]int64{0, 2000, 500, 1400, 2300, 3200}, []int64{0, 2000, 2000, 2900, 3800, 4700}},
		"one stamp of old": {[]int64{0, 100, -50 * year, 200}, []int64{0, 100, 100, 200}},
		"two clocks":       {[]int64{0, -5000, 100, -4900, 200, -4800}, []int64{0, 0, 100, 100, 200, 200}},
		"decades":          {[]int64{-50 * year, 0, 100}, []int64{0, 60_000, 60_100}},
	} {
		c := clock{maxGap: time.Minute}
		var got []int64
		for _, stamp := range test.stamps {
			got = append(got, c.advance(time.UnixMilli(55*year+stamp)).Milliseconds())
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}
