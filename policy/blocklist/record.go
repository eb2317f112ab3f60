package blocklist

import (
	"errors"
	"slices"
	"strings"

	"go4.org/netipx"
)

var errAmbiguous = errors.New("holds several addresses that may not all be entries; " +
	"write first-last for a range, or one entry on each line, or name the column ip")

// role is what a column's heading or a JSON member's name says of its value.
type role uint8

const (
	roleEntry  role = 1 << iota // the entry itself
	roleLast                    // the end of a range
	roleLength                  // the prefix length of the address beside it
)

var roles = func() map[string]role {
	byName := map[string]role{}
	for r, names := range map[role]string{
		roleEntry: "ip ips ipv4 ipv6 ipaddr ipaddress ipaddresses addr address addresses " +
			"cidr network prefix subnet range srcip sourceip",
		roleLast:   "end endip ipend endaddress rangeend iprangeend last lastip lastaddress to toip ipto",
		roleLength: "cidr prefix prefixlen prefixlength mask masklen netmask subnet subnetmask bits netblock",
	} {
		for name := range strings.FieldsSeq(names) {
			byName[name] |= r
		}
	}
	return byName
}()

// roleOf goes by a name's letters and digits alone, so that "IP Address" and ip_address are the same.
func roleOf(name string) role {
	key := make([]byte, 0, 32)
	for _, c := range []byte(name) {
		if lower := c | 0x20; isDigit(c) || 'a' <= lower && lower <= 'z' {
			key = append(key, lower)
		}
	}
	return roles[string(key)]
}

// record is what one line or one JSON object says. It decides which of its addresses are entries.
type record struct {
	named     bool // its values have headings or names, so that some may be other things than entries
	cells     []cell
	length    int
	hasLength bool
}

type cell struct {
	netipx.IPRange
	role role
}

func (c cell) isAddress() bool { return c.From() == c.To() }

func (r *record) reset(named bool) { *r = record{named: named, cells: r.cells[:0]} }

// takeLength keeps text as the record's prefix length, if its role allows that and it reads as one.
func (r *record) takeLength(text string, as role) bool {
	if as&roleLength == 0 {
		return false
	}
	length, ok := parseLength(strings.TrimPrefix(text, "/"))
	if ok {
		r.length, r.hasLength = length, true
	}
	return ok
}

func (r *record) takeEntry(text string, as role) error {
	entry, err := parseEntry(text)
	if err == nil {
		r.cells = append(r.cells, cell{entry, as})
	}
	return err
}

// settle reduces the cells to the record's entries.
func (r *record) settle() (err error) {
	if r.named && !r.endsRange() && slices.ContainsFunc(r.cells, func(c cell) bool { return c.role&roleEntry != 0 }) {
		r.cells = slices.DeleteFunc(r.cells, func(c cell) bool { return c.role&roleEntry == 0 })
	}
	switch cells := r.cells; {
	case len(cells) == 1 && r.hasLength && cells[0].isAddress():
		cells[0].IPRange, err = network(cells[0].From(), r.length)
	case len(cells) == 2 && cells[0].From().Is4() != cells[1].From().Is4() && !r.endsRange():
		// One address of each family is one host's pair.
	case len(cells) == 2 && cells[0].isAddress() && cells[1].isAddress():
		cells[0].IPRange, err = r.pair(cells[0], cells[1])
		r.cells = cells[:1]
	case len(cells) > 1 && r.named:
		err = errAmbiguous
	}
	return err
}

func (r *record) endsRange() bool {
	return len(r.cells) == 2 && (r.cells[0].role|r.cells[1].role)&roleLast != 0
}

// pair reads two addresses side by side as one entry, where something shows that they are one.
func (r *record) pair(a, b cell) (netipx.IPRange, error) {
	if a.role&roleLast != 0 {
		a, b = b, a
	}
	first, last := a.From(), b.From()
	span, err := between(first, last)
	if b.role&roleLast != 0 {
		return span, err
	}
	if length, ok := maskLength(last); ok {
		return network(first, length)
	}
	prefix, isPrefix := span.Prefix()
	wholeBlocks := first.As16()[15] == 0 && last.As16()[15] == 0xff
	if err == nil && (first == last || wholeBlocks || isPrefix && r.hasLength && prefix.Bits() == r.length) {
		return span, nil
	}
	return span, errAmbiguous
}

// addRecord adds the entries of a record that has settled.
func (c *collector) addRecord(r *record) error {
	for _, entry := range r.cells {
		if err := c.add(entry.IPRange); err != nil {
			return err
		}
	}
	return nil
}
