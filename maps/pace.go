package maps

import (
	"math/big"
	"math/bits"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/xdplimit/xdplimit/internal/bpfobj"
	"github.com/xdplimit/xdplimit/policy"
)

const (
	windowQuarters = uint64(bpfobj.CPaceLayoutWINDOW_QUARTERS)
	oneQuarter     = 1 << bpfobj.CPaceLayoutQUARTER_SHIFT
	// The most that one packet takes of a limit on bytes, for choosing its clock.
	largeFrame = 1514
)

// unitOf is how far a bucket's clock moves for one of the things that it counts.
func unitOf(l policy.Limit) uint64 {
	if l.Counts == policy.Bytes {
		return 1 << bpfobj.CPaceLayoutBYTE_SHIFT
	}
	return 1 << bpfobj.CPaceLayoutTOKEN_SHIFT
}

// paceFor returns a limit's pace, without its offset. Slopes are rounded so that a token is never late, and a window
// never short.
func (s *State) paceFor(entry limitEntry, rule ruleEntry) bpfobj.CPace {
	limit := entry.effective()
	pace := bpfobj.CPace{Size: limit.Burst}
	switch {
	case limit.Counts == policy.Concurrent:
		quarter := rule.Idle / time.Duration(windowQuarters-1)
		pace.Whole, pace.Fraction = slope(1, oneQuarter, quarter, true)
		pace.Span = uint64(quarter) * windowQuarters
	case limit.Algorithm == policy.SlidingWindow:
		pace.Whole, pace.Fraction = slope(windowQuarters-1, oneQuarter, limit.Rate.Period, false)
		pace.Span = uint64(limit.Rate.Period) / (windowQuarters - 1) * windowQuarters
		pace.Fine = true // a late tick would shorten a window
	default:
		pace.Whole, pace.Fraction = slope(limit.Rate.Count, unitOf(limit), limit.Rate.Period, true)
		pace.Size *= unitOf(limit)
		pace.Fine = overflowsBetweenTicks(limit, s.clock.tick)
	}
	return pace
}

// overflowsBetweenTicks reports whether a bucket that a packet has just found empty could fill up within two ticks. On
// the coarse clock it would then lose tokens.
func overflowsBetweenTicks(l policy.Limit, tick time.Duration) bool {
	room := float64(l.Burst) - 1
	if l.Counts == policy.Bytes {
		room = float64(l.Burst) - largeFrame
	}
	return room*l.Rate.Period.Seconds()/float64(l.Rate.Count) < 2*tick.Seconds()
}

// slope is count×unit/period, in units a nanosecond with 64 bits of fraction.
func slope(count, unit uint64, period time.Duration, roundUp bool) (whole, fraction uint64) {
	n := new(big.Int).SetUint64(count)
	n.Mul(n, new(big.Int).SetUint64(unit)).Lsh(n, 64)
	if roundUp {
		n.Add(n, big.NewInt(int64(period)-1))
	}
	n.Quo(n, big.NewInt(int64(period)))
	fraction = new(big.Int).And(n, new(big.Int).SetUint64(1<<64-1)).Uint64()
	return n.Rsh(n, 64).Uint64(), fraction
}

func readPace(p bpfobj.CPace, now moment) uint64 {
	t := now.Coarse
	if p.Fine {
		t = now.Fine
	}
	high, _ := bits.Mul64(t, p.Fraction)
	return p.Offset + t*p.Whole + high
}

func activePace(pacer *bpfobj.CPacer) bpfobj.CPace {
	return pacer.Paces[atomic.LoadUint64(&pacer.Active)&1]
}

func switchPace(pacer *bpfobj.CPacer, pace bpfobj.CPace) {
	next := atomic.LoadUint64(&pacer.Active) + 1
	pacer.Paces[next&1] = pace
	atomic.StoreUint64(&pacer.Active, next)
}

// startPacer readies a pacer that no program uses.
func startPacer(pacer *bpfobj.CPacer, pace bpfobj.CPace, window bool) {
	if !window {
		// To a clock that starts anywhere, the buckets of this id's last owner look full.
		pace.Offset = rand.Uint64()
	}
	// A state of another generation than its tag is a full bucket.
	*pacer = bpfobj.CPacer{Ceiling: bpfobj.CSlot{Tag: uint64(bpfobj.CTableLayoutGENERATION)}}
	pacer.Paces[0] = pace
}

func stopPacer(pacer *bpfobj.CPacer) {
	pace := activePace(pacer)
	pace.Size = 0
	switchPace(pacer, pace)
}

// retune gives a running pacer a new slope and size, with no jump in its reading.
func (s *State) retune(pacer *bpfobj.CPacer, pace bpfobj.CPace) error {
	old := activePace(pacer)
	if pace.Offset = old.Offset; pace == old {
		return nil
	}
	// Packets follow the old pace until the switch, a moment after the clock was read. If it was the faster one, they
	// have spent tokens that the new one would take long to make up. The second round moves it on by those.
	for round := range 2 {
		now, err := s.clock.now()
		if err != nil {
			return err
		}
		behind := readPace(old, now) - readPace(pace, now)
		if round == 0 || int64(behind) > 0 {
			pace.Offset += behind
			switchPace(pacer, pace)
		}
	}
	return nil
}
