package client

import "fmt"

// Error is the agent's reason for not doing what it was asked.
type Error struct {
	Kind    ErrorKind `json:"kind"`
	Message string    `json:"error"` // one line, with the cause and the cure
}

// ErrorKind says whose move it is.
type ErrorKind string

// The kinds of error.
const (
	Invalid ErrorKind = "invalid" // the request or the policy is wrong
	Refused ErrorKind = "refused" // it is well formed, but harmful or pointless as things stand
	Failed  ErrorKind = "failed"  // the agent tried and could not
)

// Errorf returns an [*Error] with a formatted message.
func Errorf(kind ErrorKind, format string, args ...any) error {
	return &Error{Kind: kind, Message: fmt.Sprintf(format, args...)}
}

func (e *Error) Error() string { return e.Message }
