package main

import (
	"strings"
	"testing"

	"github.com/xdplimit/xdplimit/client"
)

func TestUsersTextStaysInItsCell(t *testing.T) {
	var output strings.Builder
	p := newPage(&output)
	banTable.print(p, []client.Ban{{Tag: "a\tb", Reason: "\x1b[2J\nnext line"}})
	if err := p.flush(); err != nil {
		t.Fatal(err)
	}
	if want := `never    a\tb  \x1b[2J\nnext line` + "\n"; !strings.HasSuffix(output.String(), want) {
		t.Errorf("got %q, want it to end in %q", &output, want)
	}
}
