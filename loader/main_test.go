package loader

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"
)

// roleVariable tells a copy of the test binary what it was started as.
const roleVariable = "XDPLIMIT_LOADER_TEST_ROLE"

// TestMain runs the tests in a copy of this process that has network and mount namespaces of its
// own, since the loader works on whatever interfaces its process sees.
func TestMain(m *testing.M) {
	switch os.Getenv(roleVariable) {
	case "tests":
		os.Exit(m.Run())
	case "agent":
		exit(runAgent(os.Args[1], os.Args[2:]))
	}
	tests := copyOfSelf("tests", os.Args[1:]...)
	tests.Stdout, tests.Stderr = os.Stdout, os.Stderr
	tests.SysProcAttr.Unshareflags = syscall.CLONE_NEWNET | syscall.CLONE_NEWNS
	err := tests.Run()
	if errors.Is(err, syscall.EPERM) {
		err = fmt.Errorf("these tests need root: %w", err)
	}
	exit(err)
}

func exit(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func copyOfSelf(role string, args ...string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", args...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}
