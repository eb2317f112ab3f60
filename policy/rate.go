package policy

import (
	"math/big"
	"strings"
	"time"
	"unicode"
)

// parseRate reads a rate such as 5/s, 0.5/s or 17/30s, and for Bytes also 10MB/s or 100Mbit/s. A whole count stays
// as written: 60/min is 60 in one minute. It also returns the count as written, which may be a fraction.
func parseRate(text string, counts Counted) (Rate, *big.Rat, error) {
	amount, span, ok := strings.Cut(text, "/")
	if !ok || urlPattern.MatchString(text) {
		return Rate{}, nil, fault(quote(text)+" is no rate", "write an amount and a time, as in "+counts.exampleRates())
	}
	count, err := parseAmount(amount, counts)
	if err != nil {
		return Rate{}, nil, err
	}
	if span = strings.TrimSpace(span); strings.IndexFunc(span, unicode.IsLetter) == 0 {
		span = "1" + span
	}
	period, err := ParseDuration(span)
	if err != nil {
		return Rate{}, nil, fault(quote(text)+" has no time after the slash",
			"use ms, s, min, h or d, as in "+counts.exampleRates())
	}

	perNanosecond := new(big.Rat).Quo(count, big.NewRat(int64(period), 1))
	fastest := Rate{Count: counts.bounds().perSecond, Period: time.Second}
	switch {
	case count.Sign() == 0:
		return Rate{}, nil, fault("a rate cannot be zero",
			`to refuse everything, write a rule with "action: drop" and no limits`)
	case perNanosecond.Cmp(big.NewRat(1, int64(year))) < 0:
		return Rate{}, nil, fault("the rate "+quote(text)+" is too low", "write 1/365d or more")
	case perNanosecond.Cmp(big.NewRat(int64(fastest.Count), int64(fastest.Period))) > 0:
		return Rate{}, nil, fault("the rate "+quote(text)+" is too high", "write "+fastest.Format(counts)+" or less")
	}
	stretched := new(big.Int).Mul(count.Denom(), big.NewInt(int64(period)))
	if !stretched.IsInt64() || !count.Num().IsUint64() {
		return Rate{}, nil, fault("the rate "+quote(text)+" has too many digits", "round it, or write it for a shorter time")
	}
	return Rate{Count: count.Num().Uint64(), Period: time.Duration(stretched.Int64())}, count, nil
}

func (c Counted) exampleRates() string {
	if c == Bytes {
		return "10MB/s or 100Mbit/s"
	}
	return "5/s, 30/min or 17/30s"
}

// Format returns the rate as a policy would write it for that counted thing. It reads back exactly.
func (r Rate) Format(counts Counted) string {
	period := FormatDuration(r.Period)
	if unit := strings.TrimPrefix(period, "1"); timeUnits[unit] != 0 {
		period = unit
	}
	return counts.format(r.Count) + "/" + period
}

// PerSecond returns the rate as a number, which is close but not exact.
func (r Rate) PerSecond() float64 { return float64(r.Count) / r.Period.Seconds() }

// String returns the rate with a plain count, such as 60/min.
func (r Rate) String() string { return r.Format(Packets) }
