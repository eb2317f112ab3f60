// Command xdplimit is the agent of the xdplimit rate limiter, and the tool that operators control it with.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"

	"github.com/xdplimit/xdplimit/client"
	"github.com/xdplimit/xdplimit/internal/plaintext"
	"github.com/xdplimit/xdplimit/policy"
)

// env is all that a command knows of its process.
type env struct {
	stdin          io.Reader
	stdout, stderr io.Writer
	getenv         func(string) string
	notify         func(chan<- os.Signal, ...os.Signal)

	socket, pinDir, stateDir string
	json                     bool
}

// The exit statuses.
const (
	exitDone   = 0
	exitFailed = 1
	exitUsage  = 2 // wrong usage or policy
)

func main() {
	e := &env{stdin: os.Stdin, stdout: os.Stdout, stderr: os.Stderr, getenv: os.Getenv, notify: signal.Notify}
	os.Exit(e.execute(context.Background(), os.Args[1:]))
}

// execute runs one command line, prints its error as one line, and returns the exit status.
func (e *env) execute(ctx context.Context, args []string) int {
	root := newRoot(e)
	root.SetArgs(args)
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return exitDone
	}
	status := exitUsage
	if failure, ok := errors.AsType[commandError](err); ok {
		status = failure.exitStatus()
	} else {
		err = fmt.Errorf("%w; see `%s --help`", err, cmd.CommandPath())
	}
	fmt.Fprintln(e.stderr, "xdplimit:", plaintext.Line(strings.ReplaceAll(err.Error(), "\n", "; ")))
	return status
}

// commandError is the error of a command that ran. Any other is about the command line.
type commandError struct{ error }

func (e commandError) exitStatus() int {
	_, badPolicy := errors.AsType[*policy.Error](e.error)
	refusal, ok := errors.AsType[*client.Error](e.error)
	if badPolicy || ok && refusal.Kind == client.Invalid {
		return exitUsage
	}
	return exitFailed
}

// usageErrorf is for wrong usage that only a running command can see.
func usageErrorf(format string, args ...any) error {
	return client.Errorf(client.Invalid, format, args...)
}
