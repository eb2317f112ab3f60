// Package blocklist reads address lists as their publishers ship them and as people save them.
//
// It has no parser for each publisher: text goes through one line grammar, and JSON through one walk.
// docs/lists.md describes both.
package blocklist

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"regexp"
	"strings"

	"go4.org/netipx"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/xdplimit/xdplimit/policy/addrset"
)

// The size of the largest list.
const (
	MaxBytes   = 256 << 20 // unpacked
	MaxEntries = 10_000_000
)

const (
	maxLineBytes = 256 << 10
	keptProblems = 10
	// A text with this many more bad lines than entries is no list, and is not read to its end.
	hopelessProblems = 1000
)

// ErrTooLarge is the cause of the error for a list over MaxBytes or MaxEntries.
var ErrTooLarge = errors.New("the list is too large")

// ErrTooManyBytes is ErrTooLarge for MaxBytes, for callers that learn a list's size before they read it.
var ErrTooManyBytes = fmt.Errorf("%w: over %d MiB unpacked; split it into several sources", ErrTooLarge, MaxBytes>>20)

var (
	errTooManyEntries = fmt.Errorf("%w: over %d million entries; split it into several sources",
		ErrTooLarge, MaxEntries/1_000_000)
	errLongLine = fmt.Errorf("a line or value is over %d KiB long; write one entry on each line", maxLineBytes>>10)
)

// List is what one file or feed holds.
type List struct {
	Entries   int          // duplicates included
	Addresses *addrset.Set // as written

	// LeftOut holds the private, shared, loopback and link-local ranges that some entry covers whole.
	// Guarded is Addresses without them, but with any narrower entry inside them.
	LeftOut []netip.Prefix
	Guarded *addrset.Set

	BadLines int       // how many lines were not understood
	Problems []Problem // the first few of those
	Headings []int     // the lines above the first entry that were taken for a title or a header row

	// OpenEnded says that nothing shows the text to be whole: it is neither JSON nor gzipped,
	// and its last line has no line end.
	OpenEnded bool
}

// Problem is a line that was not understood.
type Problem struct { //nolint:errname // a List holds these as findings, and only Read makes them errors
	Name  string // of the list
	Line  int
	Text  string // the start of the line or value; may be empty
	Cause error
}

// Error names the place, the cause and the cure, in one line that is safe to print.
func (p Problem) Error() string {
	if p.Text == "" {
		return fmt.Sprintf("%s:%d: %v", p.Name, p.Line, p.Cause)
	}
	return fmt.Sprintf("%s:%d: %q: %v", p.Name, p.Line, p.Text, p.Cause)
}

// Unwrap returns the cause.
func (p Problem) Unwrap() error { return p.Cause }

// Err returns the list's problems, one on each line, or nil if every line was understood.
func (l *List) Err() error {
	var errs []error
	for _, p := range l.Problems {
		errs = append(errs, p)
	}
	if more := l.BadLines - len(l.Problems); more > 0 {
		errs = append(errs, fmt.Errorf("and at least %d more lines like these", more))
	}
	return errors.Join(errs...)
}

// Read reads a list in any format, gzipped or not, and fails unless it understands every line.
// Errors call the list by name.
func Read(r io.Reader, name string) (*List, error) {
	list, err := ReadTolerant(r, name)
	if err != nil {
		return nil, err
	}
	if err := list.Err(); err != nil {
		return nil, err
	}
	return list, nil
}

// ReadTolerant is Read, but leaves it to the caller to judge the lines that were not understood.
// It fails for input that is unreadable, cut off or too large; such an error quotes none of the input.
// Where bad lines outnumber the entries by a thousand, it stops and returns what it has.
func ReadTolerant(r io.Reader, name string) (*List, error) {
	return (&collector{name: name}).collect(r)
}

func (c *collector) collect(r io.Reader) (*List, error) {
	if err := c.read(r); err != nil && !errors.Is(err, errHopeless) {
		if errors.As(err, new(Problem)) {
			return nil, err
		}
		return nil, fmt.Errorf("%s: %w", c.name, err)
	}
	list := c.list
	list.Addresses, list.Guarded, list.LeftOut = c.guard.sets()
	return &list, nil
}

var (
	gzipMagic   = []byte{0x1f, 0x8b}
	jsonOpening = regexp.MustCompile(`^((?:\s*(?:#|;|//).*\n)*)\s*(?:\{|\[\s*["{\[\]])`) // after any comments
	errHopeless = errors.New("this is no list")
)

// collector gathers what the line grammar and the JSON walk find.
type collector struct {
	name  string
	list  List
	guard privateGuard

	keepEntries bool
	entries     []netipx.IPRange
}

func (c *collector) read(r io.Reader) error {
	raw := bufio.NewReaderSize(&boundedReader{r: r}, 64<<10)
	r = raw
	magic, _ := raw.Peek(len(gzipMagic)) // an error comes again with the next read
	gzipped := bytes.Equal(magic, gzipMagic)
	if gzipped {
		unpacked, err := gzip.NewReader(raw)
		if err != nil {
			return fmt.Errorf("unpack: %w", err)
		}
		r = &boundedReader{r: unpacked}
	}
	text := bufio.NewReaderSize(transform.NewReader(r, unicode.BOMOverride(transform.Nop)), maxLineBytes)
	start, _ := text.Peek(4096)
	if opening := jsonOpening.FindSubmatch(start); opening != nil {
		comments := opening[1]
		linesAbove := bytes.Count(comments, []byte("\n"))
		_, _ = text.Discard(len(comments)) // they are in the buffer
		return readJSON(text, linesAbove, c)
	}
	err := readLines(text, c)
	c.list.OpenEnded = c.list.OpenEnded && !gzipped
	return err
}

func (c *collector) add(entry netipx.IPRange) error {
	if c.list.Entries++; c.list.Entries > MaxEntries {
		return errTooManyEntries
	}
	c.guard.add(entry)
	if c.keepEntries {
		c.entries = append(c.entries, entry)
	}
	return nil
}

// report notes a line that was not understood, and says whether reading should stop.
func (c *collector) report(line int, text string, cause error) error {
	if len(c.list.Problems) < keptProblems {
		excerpt := fmt.Sprintf("%.80s", strings.TrimSpace(text))
		c.list.Problems = append(c.list.Problems, Problem{c.name, line, excerpt, cause})
	}
	if c.list.BadLines++; c.list.BadLines > c.list.Entries+hopelessProblems {
		return errHopeless
	}
	return nil
}

// boundedReader fails after MaxBytes. Its first error is its last word, so peeking loses none.
type boundedReader struct {
	r    io.Reader
	read int
	err  error
}

func (b *boundedReader) Read(p []byte) (n int, err error) {
	if b.err != nil {
		return 0, b.err
	}
	n, b.err = b.r.Read(p)
	if b.read += n; b.read > MaxBytes {
		b.err = ErrTooManyBytes
	} else if b.err == io.ErrUnexpectedEOF { //nolint:errorlint // a wrapped one is explained already
		b.err = fmt.Errorf("the list is cut off: %w", b.err)
	}
	return n, b.err
}
