// Package plaintext keeps users' text from acting on the terminal that shows it.
package plaintext

import (
	"strconv"
	"strings"
	"unicode"
)

// Line returns text with every line break, escape and other invisible character spelled out, as in `\x1b`.
func Line(text string) string {
	if !strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) {
		return text
	}
	var line strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) {
			line.WriteRune(r)
		} else {
			line.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return line.String()
}
