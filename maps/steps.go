package maps

import (
	"slices"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
)

// compileSteps plans how a packet meets a stage's limits, which the rule has already.
//
// The source's own limits are all asked before any is charged, so that its steady refusals write nothing. The last to be
// asked is charged at once, and `concurrent` is only ever asked. The first step always asks the first limit.
func compileSteps(stage *bpfobj.CStage, rule *bpfobj.CRule) {
	var asked, own, wider []uint8
	for i := stage.First; i < stage.End; i++ {
		switch limit := rule.Limits[i]; {
		case !limit.Own:
			wider = append(wider, i)
		case limit.Counts != bpfobj.CCountedCOUNTED_CONCURRENT:
			own = append(own, i)
			fallthrough
		default:
			asked = append(asked, i)
		}
	}
	slices.Reverse(own)
	asked = slices.DeleteFunc(asked, func(i uint8) bool { return i == stage.First || len(own) > 0 && i == own[0] })

	var steps []bpfobj.CStep
	if stage.First < stage.End {
		steps = append(steps, bpfobj.CStep{Limit: stage.First})
	}
	for _, i := range asked {
		steps = append(steps, bpfobj.CStep{Limit: i})
	}
	for _, i := range slices.Concat(own, wider) {
		steps = append(steps, bpfobj.CStep{Limit: i, Spends: 1 << i})
	}
	stage.StepCount = uint8(copy(stage.Steps[:], steps))
}
