package policy

import (
	"fmt"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	day  = 24 * time.Hour
	year = 365 * day
)

// quantityPattern matches a decimal number and the unit after it, at the start of a text.
var quantityPattern = regexp.MustCompile(`^(\d[\d_]{0,29}(?:\.\d{1,20})?|\.\d{1,20})\p{Zs}*([A-Za-z]*)\p{Zs}*`)

// cutQuantity takes a number and its unit off the front of s. The number is nil if s starts with none.
func cutQuantity(s string) (number *big.Rat, unit, rest string) {
	parts := quantityPattern.FindStringSubmatch(s)
	if parts == nil {
		return nil, "", s
	}
	number, _ = new(big.Rat).SetString(strings.ReplaceAll(parts[1], "_", ""))
	return number, parts[2], s[len(parts[0]):]
}

// between makes a parser of a whole number.
func between(least, most int) func(string) (int, error) {
	return func(s string) (int, error) {
		number, err := strconv.Atoi(strings.ReplaceAll(strings.TrimSpace(s), "_", ""))
		if err != nil || number < least || number > most {
			return 0, fault(quote(s)+" does not fit here", fmt.Sprintf("write a whole number from %d to %d", least, most))
		}
		return number, nil
	}
}

var timeUnits = map[string]time.Duration{
	"ns": time.Nanosecond, "us": time.Microsecond, "ms": time.Millisecond,
	"s": time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
	"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
	"h": time.Hour, "hr": time.Hour, "hrs": time.Hour, "hour": time.Hour, "hours": time.Hour,
	"d": day, "day": day, "days": day,
	"w": 7 * day, "week": 7 * day, "weeks": 7 * day,
}

// ParseDuration reads a time longer than zero, such as 90s, 10min, 10m, 1.5h, 1h30m or 7d.
func ParseDuration(text string) (time.Duration, error) {
	total := new(big.Rat)
	for rest := strings.TrimSpace(text); rest != ""; {
		number, unit, tail := cutQuantity(rest)
		length := timeUnits[strings.ToLower(unit)]
		switch {
		case number == nil || length == 0:
			return 0, fault(quote(text)+" is no length of time", "write a number and a unit, as in 30s, 10min, 1h or 7d")
		case unit == "M":
			return 0, fault(quote(text)+" could mean minutes or months", "write min for minutes, or count in days, as in 30d")
		}
		total.Add(total, number.Mul(number, big.NewRat(int64(length), 1)))
		rest = tail
	}
	if total.Sign() == 0 || !total.IsInt() || !total.Num().IsInt64() {
		return 0, fault("the time "+quote(text)+" is out of range",
			"write more than zero and less than 292 years, in whole nanoseconds")
	}
	return time.Duration(total.Num().Int64()), nil
}

func durationBetween(least, most time.Duration) func(string) (time.Duration, error) {
	return func(s string) (time.Duration, error) {
		d, err := ParseDuration(s)
		if err == nil && (d < least || d > most) {
			return 0, fault("the time "+quote(s)+" is out of range",
				"write from "+FormatDuration(least)+" to "+FormatDuration(most))
		}
		return d, err
	}
}

// FormatDuration writes a time in the largest unit that it is a whole number of, such as 90s or 7d.
func FormatDuration(d time.Duration) string {
	if d == 0 {
		return "0s"
	}
	for _, unit := range []string{"d", "h", "min", "s", "ms", "us"} {
		if length := timeUnits[unit]; d%length == 0 {
			return fmt.Sprintf("%d%s", int64(d/length), unit)
		}
	}
	return fmt.Sprintf("%dns", int64(d))
}

// sizePrefixes runs from the largest to the smallest.
var sizePrefixes = []struct {
	name   string
	factor uint64
}{
	{"Ti", 1 << 40},
	{"T", 1e12},
	{"Gi", 1 << 30},
	{"G", 1e9},
	{"Mi", 1 << 20},
	{"M", 1e6},
	{"Ki", 1 << 10},
	{"k", 1e3},
	{"", 1},
}

// parseAmount reads a number of things, or a size where bytes are counted.
func parseAmount(s string, counts Counted) (*big.Rat, error) {
	number, unit, rest := cutQuantity(strings.TrimSpace(s))
	switch {
	case number == nil || rest != "":
		return nil, fault(quote(s)+" is no amount", "write a number such as 5, 0.5 or 10000, with no sign or commas")
	case unit == "":
		return number, nil
	case counts != Bytes:
		return nil, fault(quote(s)+" has a unit, which only bytes take", "write a plain number, such as 10000")
	}
	lower := strings.ToLower(unit)
	for _, prefix := range sizePrefixes {
		size := new(big.Rat).Mul(number, new(big.Rat).SetUint64(prefix.factor))
		switch base, ok := strings.CutPrefix(lower, strings.ToLower(prefix.name)); {
		case !ok:
		case base == "bit" || base == "bits":
			return size.Quo(size, big.NewRat(8, 1)), nil
		case base == "b" && strings.HasSuffix(unit, "b"):
			return nil, fault(quote(s)+" could mean bits or bytes", fmt.Sprintf("write %[1]sB or %[1]sbit", prefix.name))
		case base == "b" || base == "byte" || base == "bytes":
			return size, nil
		}
	}
	return nil, fault(quote(s)+" is no size", "use B, kB, MB, GB or TB, KiB to TiB, or kbit to Tbit")
}

// formatSize writes bytes exactly, in the unit that makes the number smallest.
func formatSize(size uint64) string {
	for _, prefix := range sizePrefixes {
		if size >= prefix.factor && size%prefix.factor == 0 {
			return fmt.Sprintf("%d%sB", size/prefix.factor, prefix.name)
		}
	}
	return "0B"
}

func (c Counted) format(amount uint64) string {
	if c == Bytes {
		return formatSize(amount)
	}
	return strconv.FormatUint(amount, 10)
}
