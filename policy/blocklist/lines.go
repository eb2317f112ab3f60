package blocklist

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"regexp"
	"slices"
	"strings"
)

const maxHeadings = 5

var (
	errException = errors.New("a list cannot hold exceptions; remove the line, and put its address under allow")
	errOpenQuote = errors.New("a quote opens a column and never closes; close it or remove it")
)

// lineReader is the line grammar.
type lineReader struct {
	*collector
	splitter
	number int // of the current line
	record record

	row     strings.Builder // a table's row so far, while a quoted column runs over several lines
	rowLine int             // where that row began

	headings    []string // the text of the lines in List.Headings
	header      []role   // by column, or by word if the header row has only spaces in it
	entryColumn bool     // entries have come from a column that is named for them
}

func readLines(text *bufio.Reader, c *collector) error {
	r := lineReader{collector: c}
	for {
		// One string for a bufferful of lines spares an allocation for each.
		chunk, err := text.Peek(text.Size())
		if errors.Is(err, io.EOF) {
			c.list.OpenEnded = len(chunk) > 0 && !bytes.ContainsAny(chunk[len(chunk)-1:], "\r\n")
			if err := r.readChunk(string(chunk)); err != nil {
				return err
			}
			return r.finish()
		}
		if err != nil {
			return err
		}
		chunk = bytes.TrimSuffix(chunk, []byte("\r")) // its \n may be yet to come
		end := bytes.LastIndexAny(chunk, "\r\n") + 1
		if end == 0 {
			return Problem{Name: c.name, Line: r.number + 1, Cause: errLongLine}
		}
		if err := r.readChunk(string(chunk[:end])); err != nil {
			return err
		}
		_, _ = text.Discard(end) // cannot fail for bytes that were peeked at
	}
}

func (r *lineReader) readChunk(chunk string) error {
	for chunk != "" {
		r.number++
		if chunk[0] == '\n' {
			chunk = chunk[1:]
			continue
		}
		var line string
		line, chunk = cutLine(chunk)
		var err error
		if r.row.Len() > 0 {
			err = r.continueRow(line)
		} else {
			err = r.readLine(line)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *lineReader) continueRow(line string) error {
	r.row.WriteString(" " + line)
	if r.row.Len() > maxLineBytes {
		return Problem{Name: r.name, Line: r.rowLine, Cause: errOpenQuote}
	}
	if strings.Count(line, `"`)%2 == 0 {
		return nil
	}
	row := r.row.String()
	r.row.Reset()
	return r.readLine(row)
}

func (r *lineReader) readLine(line string) error {
	words := r.split(line)
	if r.openCell && r.isTable() && len(words) > 0 && strings.Count(line, `"`)%2 == 1 {
		r.row.WriteString(line)
		r.rowLine = r.number
		return nil
	}
	if len(words) == 0 {
		return nil
	}
	err := r.readRecord(words)
	switch {
	case err == nil:
		return r.addRecord(&r.record)
	case errors.Is(err, errNoEntry) && (isBookkeeping(words) || r.takeHeading(line, words)):
		return nil
	}
	return r.report(r.number, line, err)
}

// readRecord finds the entries among a line's words. An entry opens a column or follows another entry,
// so an address in the middle of a sentence, as in an error page, is none.
func (r *lineReader) readRecord(words []word) error {
	words, err := dropKeywords(words)
	if err != nil {
		return err
	}
	byWord := !r.isTable() && r.knowsColumns() && len(words) == len(r.header) && words[len(words)-1].column == 0
	r.record.reset(r.isTable() || byWord)
	for i, afterEntry := 0, false; i < len(words); {
		var as role
		if w := words[i]; byWord {
			as = r.header[i]
		} else if r.isTable() && w.column < len(r.header) && (w.opens || afterEntry) {
			as = r.header[w.column]
		}
		taken, err := r.readCell(words[i:], as, i == 0 || afterEntry)
		if err != nil {
			return err
		}
		if afterEntry && taken == 0 && !r.record.named {
			if len(r.record.cells) == 2 {
				r.record.takeLength(words[i].text, roleLength) // first, last, length
			}
			break
		}
		i, afterEntry = i+max(taken, 1), taken > 0
	}
	return r.settle()
}

// readCell returns how many words it took for an entry.
func (r *lineReader) readCell(words []word, as role, expected bool) (int, error) {
	w := words[0]
	if r.record.takeLength(w.text, as) || !expected && !w.opens && as == 0 || !looksLikeEntry(w.text) {
		return 0, nil
	}
	text, taken := joinEntry(words)
	err := r.record.takeEntry(text, as)
	if err != nil && r.record.named && as == 0 && len(r.record.cells) > 0 {
		return 0, nil // a version number, say, in some other column
	}
	return taken, err
}

func (r *lineReader) settle() error {
	if len(r.record.cells) == 0 {
		return errNoEntry
	}
	if err := r.record.settle(); err != nil {
		return err
	}
	inEntryColumn := r.record.cells[0].role&roleEntry != 0
	if r.isTable() && r.entryColumn && !inEntryColumn && len(r.words) > 1 {
		return errNoEntry // the row's address belongs to some other column
	}
	r.entryColumn = r.entryColumn || inEntryColumn
	return nil
}

// dropKeywords removes what comes before the entry in `ipset save`, in Tor's exit list and in a bulleted list.
func dropKeywords(words []word) ([]word, error) {
	switch first := words[0]; {
	case isDigit(first.text[0]) || len(words) == 1:
	case first.isAny("ExitAddress", "-", "*", "•"):
		return words[1:], nil
	case first.isAny("add") && len(words) > 2 && !looksLikeEntry(words[1].text):
		options := words[3:]
		if slices.ContainsFunc(options, func(w word) bool { return w.text == "nomatch" }) {
			return nil, errException
		}
		if len(options) > 0 && options[0].opens && !options[0].isAny("timeout", "comment", "packets") {
			return nil, errPort // a set of pairs, such as hash:ip,port
		}
		return words[2:3], nil
	}
	return words, nil
}

// isBookkeeping knows the lines of `ipset save` and of Tor's exit list that hold no entry.
func isBookkeeping(words []word) bool {
	return len(words) > 1 && words[0].isAny("create", "ExitNode", "Published", "LastStatus", "Downloaded") &&
		!looksLikeEntry(words[1].text)
}

// notHeading matches markup, binary data, and what may be a mistyped address or a host name.
var notHeading = regexp.MustCompile(`\d\.\d+\.\d+\.|::|[\x00-\x08]|^\W*(\d|[\w-]+[.:]\w)|` +
	`^\s*[<{]|^\s*\w*[-\d][\w-]*\s*$`)

// takeHeading reports whether line is a title or a header row, and learns the columns' roles from it.
func (r *lineReader) takeHeading(line string, words []word) bool {
	if slices.Contains(r.headings, line) && r.list.Entries > 0 {
		return true // two exports, one after the other
	}
	if r.list.Entries > 0 || len(r.headings) == maxHeadings || notHeading.MatchString(line) && roleOf(line) == 0 {
		return false
	}
	r.headings = append(r.headings, strings.Clone(line))
	r.list.Headings = append(r.list.Headings, r.number)
	if !r.isTable() { // otherwise it is a remark under the header row
		r.learnColumns(words)
	}
	return true
}

// learnColumns takes words for the header row. Without a name that it knows, they may be a title instead.
func (r *lineReader) learnColumns(words []word) {
	r.header = r.header[:0]
	last := words[len(words)-1]
	if last.column == words[0].column {
		for _, w := range words {
			r.header = append(r.header, roleOf(w.text))
		}
		return
	}
	names := make([][]string, last.column+1)
	for _, w := range words {
		names[w.column] = append(names[w.column], w.text)
	}
	for _, name := range names {
		r.header = append(r.header, roleOf(strings.Join(name, "")))
	}
	if r.knowsColumns() {
		r.separator = r.lastSeparator
	}
}

func (r *lineReader) knowsColumns() bool {
	return slices.ContainsFunc(r.header, func(as role) bool { return as != 0 })
}

// finish reports an open row, and the headings of a text that has no entries, unless it is an empty table.
func (r *lineReader) finish() error {
	if r.row.Len() > 0 {
		return Problem{Name: r.name, Line: r.rowLine, Cause: errOpenQuote}
	}
	emptyTable := (r.isTable() || len(r.header) == 1) && r.knowsColumns()
	if r.list.Entries > 0 || emptyTable {
		return nil
	}
	for i, text := range r.headings {
		if err := r.report(r.list.Headings[i], text, errNoEntry); err != nil {
			return err
		}
	}
	r.list.Headings = nil
	slices.SortFunc(r.list.Problems, func(a, b Problem) int { return a.Line - b.Line })
	return nil
}
