// Package wake has the two ways in which a background loop waits and is woken.
package wake

import "time"

// Signal wakes whoever receives from c, which must have a buffer. It never blocks: signals that pile up are one.
func Signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Pause waits for d, and returns false if done is closed by then.
func Pause(d time.Duration, done <-chan struct{}) bool {
	select {
	case <-done:
	case <-time.After(d):
	}
	select {
	case <-done:
		return false
	default:
		return true
	}
}
