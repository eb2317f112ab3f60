package maps

// OpenOnInjectedClock is Open for a State whose clock moves only by SetTime.
func OpenOnInjectedClock(dir string) (*State, error) { return open(pinDir(dir), true) }
