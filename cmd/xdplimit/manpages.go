//go:build manpages

package main

import (
	"log"
	"os"

	"github.com/spf13/cobra/doc"
)

// With this build tag, the program writes its man pages into the folder that is its argument, and does nothing else.
// That keeps the Markdown converter out of the real binary.
func init() {
	root := newRoot(&env{getenv: func(string) string { return "" }})
	root.DisableAutoGenTag = true
	header := &doc.GenManHeader{Section: "8", Source: "xdplimit " + version(), Manual: "xdplimit manual"}
	if err := doc.GenManTree(root, header, os.Args[1]); err != nil {
		log.Fatal(err)
	}
	os.Exit(exitDone)
}
