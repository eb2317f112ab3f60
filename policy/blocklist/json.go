package blocklist

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

const (
	maxDepth         = 32
	maxRecordEntries = 16
)

var (
	errDeep    = fmt.Errorf("the JSON is nested over %d levels deep", maxDepth)
	errSyntax  = errors.New("not valid JSON; look for a missing or extra comma, quote or bracket")
	errCutJSON = fmt.Errorf("the JSON is cut off: %w", io.ErrUnexpectedEOF)
	errNoList  = errors.New("the JSON holds no address")
)

// jsonWalker takes each string that is an entry, wherever it stands, from a run of JSON values.
type jsonWalker struct {
	*collector
	decoder *jsontext.Decoder
	source  io.Reader
	bytes   int64 // handed to the decoder
	lines   int   // line ends among those, and above them
	readErr error // as it was before the decoder wrapped it

	records   [maxDepth + 1]record // one for each open object
	entryName string               // of the member that last held an entry
	sawEmpty  bool                 // an empty array, which may be the list
}

func readJSON(text io.Reader, linesAbove int, c *collector) error {
	w := &jsonWalker{collector: c, source: text, lines: linesAbove}
	w.decoder = jsontext.NewDecoder(w, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	err := w.elements(0)
	var syntax *jsontext.SyntacticError
	switch {
	case errors.Is(err, io.EOF):
		if c.list.Entries+c.list.BadLines == 0 && !w.sawEmpty {
			return c.report(1, "", errNoList)
		}
		return nil
	case errors.As(err, &syntax) && errors.Is(err, io.ErrUnexpectedEOF):
		return Problem{Name: c.name, Line: w.lines + 1, Cause: errCutJSON}
	case syntax != nil: // its text would quote the input
		return Problem{Name: c.name, Line: w.lineAt(syntax.ByteOffset), Cause: errSyntax}
	}
	return cmp.Or(w.readErr, err)
}

// Read feeds the decoder, which would otherwise buffer a value of any length.
func (w *jsonWalker) Read(p []byte) (int, error) {
	if w.bytes-w.decoder.InputOffset() > maxLineBytes {
		w.readErr = Problem{Name: w.name, Line: w.line(), Cause: errLongLine}
		return 0, w.readErr
	}
	n, err := w.source.Read(p[:min(len(p), maxLineBytes)])
	if !errors.Is(err, io.EOF) {
		w.readErr = err
	}
	w.bytes += int64(n)
	w.lines += bytes.Count(p[:n], []byte("\n"))
	return n, err
}

func (w *jsonWalker) line() int { return w.lineAt(w.decoder.InputOffset()) }

// lineAt returns the line of an offset that the decoder has not yet gone past.
func (w *jsonWalker) lineAt(offset int64) int {
	unread := w.decoder.UnreadBuffer()
	ahead := min(max(offset-w.decoder.InputOffset(), 0), int64(len(unread)))
	return 1 + w.lines - bytes.Count(unread[ahead:], []byte("\n"))
}

// value reads the next value, and returns its text if it is a string or a number.
func (w *jsonWalker) value(depth int, inArray bool) (string, error) {
	token, err := w.decoder.ReadToken()
	if err != nil {
		return "", err
	}
	switch kind := token.Kind(); {
	case kind == '"' || kind == '0':
		return strings.TrimSpace(token.String()), nil
	case kind != '{' && kind != '[':
		return "", nil
	case depth == maxDepth:
		return "", Problem{Name: w.name, Line: w.line(), Cause: errDeep}
	case kind == '{' || inArray:
		err = w.members(depth+1, kind == '{')
	default:
		w.sawEmpty = w.sawEmpty || w.decoder.PeekKind() == ']'
		err = w.elements(depth + 1)
	}
	if err == nil {
		_, err = w.decoder.ReadToken() // the closing bracket
	}
	return "", err
}

// elements reads an array, or the top level. Once it holds an entry, all its other strings must be entries.
func (w *jsonWalker) elements(depth int) error {
	var stray Problem // the first string that came before any entry
	listing := false
	for w.decoder.PeekKind() != ']' || depth == 0 {
		text, err := w.value(depth, depth > 0)
		switch {
		case err != nil || text == "":
		case listing || looksLikeEntry(text):
			listing = true
			err = w.entry(text)
		case stray.Line == 0:
			stray = Problem{Line: w.line(), Text: text}
		}
		if err != nil {
			return err
		}
	}
	if listing && stray.Line > 0 {
		return w.report(stray.Line, stray.Text, errNoEntry)
	}
	return nil
}

func (w *jsonWalker) entry(text string) error {
	entry, err := parseEntry(text)
	if err != nil {
		return w.report(w.line(), text, err)
	}
	return w.add(entry)
}

// members reads an object, or an array inside an array, as one record: the row of a table.
func (w *jsonWalker) members(depth int, named bool) error {
	r := &w.records[depth]
	r.reset(true)
	var bad Problem // the first value that should have been an entry
	for kind := w.decoder.PeekKind(); kind != '}' && kind != ']'; kind = w.decoder.PeekKind() {
		name, text, err := w.member(depth, named)
		if err != nil {
			return err
		}
		if cause := w.take(r, name, text); cause != nil && bad.Cause == nil {
			bad = Problem{Line: w.line(), Text: text, Cause: cause}
		}
	}
	if bad.Cause != nil && (len(r.cells) == 0 || looksLikeEntry(bad.Text)) {
		return w.report(bad.Line, bad.Text, bad.Cause)
	}
	if err := r.settle(); err != nil {
		return w.report(w.line(), "", err)
	}
	return w.addRecord(r)
}

// member reads a name and its value. A name that is an entry counts as one, and its value is a remark.
func (w *jsonWalker) member(depth int, named bool) (name, text string, err error) {
	if named {
		if name, err = w.value(depth, false); err != nil {
			return "", "", err
		}
	}
	if looksLikeEntry(name) {
		if err := w.entry(name); err != nil {
			return "", "", err
		}
		return "", "", w.skip(depth)
	}
	text, err = w.value(depth, !named)
	return name, text, err
}

// skip passes over a value, in memory that does not grow with its size.
func (w *jsonWalker) skip(depth int) error {
	for {
		if _, err := w.decoder.ReadToken(); err != nil || w.decoder.StackDepth() == depth {
			return err
		}
	}
}

// take puts a member in its record, and returns what is wrong with one that should be an entry.
func (w *jsonWalker) take(r *record, name, text string) error {
	as := roleOf(name)
	switch {
	case text == "" || r.takeLength(text, as):
		return nil
	case len(r.cells) == maxRecordEntries && looksLikeEntry(text):
		return errAmbiguous
	case looksLikeEntry(text):
		w.entryName = name
		return r.takeEntry(text, as)
	case as&roleEntry != 0 || name != "" && name == w.entryName:
		return errNoEntry
	}
	return nil
}
