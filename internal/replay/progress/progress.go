// Package progress shows on a terminal how much of a stream has been read.
package progress

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/charmbracelet/x/term"
)

const (
	redrawInterval = 100 * time.Millisecond
	barWidth       = 30
	eraseLine      = "\r\x1b[K"
)

// Watch returns a reader of input that draws a bar on screen, and a function that erases it. size is the length of
// the input, or zero if that is not known. Nothing is drawn on a screen that is no terminal.
func Watch(input io.Reader, size int64, screen io.Writer) (watched io.Reader, erase func()) {
	if !isTerminal(screen) {
		return input, func() {}
	}
	return &bar{input: input, size: size, screen: screen}, func() { fmt.Fprint(screen, eraseLine) }
}

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(file.Fd())
}

type bar struct {
	input      io.Reader
	screen     io.Writer
	size, read int64
	drawn      time.Time
}

func (b *bar) Read(p []byte) (int, error) {
	n, err := b.input.Read(p)
	b.read += int64(n)
	if time.Since(b.drawn) >= redrawInterval {
		b.drawn = time.Now()
		fmt.Fprint(b.screen, eraseLine, b.line())
	}
	return n, err
}

func (b *bar) line() string {
	read := float64(b.read) / 1e6
	if b.size < b.read || b.size == 0 { // a pipe, or a file that is still growing
		return fmt.Sprintf("%.1f MB read", read)
	}
	done := strings.Repeat("#", int(b.read*barWidth/b.size))
	return fmt.Sprintf("[%-*s] %3d%%  %.1f of %.1f MB", barWidth, done, b.read*100/b.size, read, float64(b.size)/1e6)
}
