package testagent

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
)

// BinaryVariable names an xdplimit binary to test, where there is no Go toolchain to build one.
const BinaryVariable = "TEST_XDPLIMIT_BINARY"

var buildDir string

// Main runs a package's tests, and removes the binary that they built. Call it from TestMain.
func Main(m *testing.M) int {
	defer func() { os.RemoveAll(buildDir) }()
	return m.Run()
}

// Binary returns the path of the real xdplimit, which it builds once. Any user can run it.
func Binary(tb testing.TB) string {
	tb.Helper()
	path, err := build()
	check(tb, err)
	return path
}

var build = sync.OnceValues(func() (path string, err error) {
	if path = os.Getenv(BinaryVariable); path != "" {
		return path, nil
	}
	if buildDir, err = os.MkdirTemp("", "xdplimit-test-"); err != nil {
		return "", err
	}
	path = filepath.Join(buildDir, "xdplimit")
	cmd := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s", "-o", path,
		"github.com/xdplimit/xdplimit/cmd/xdplimit")
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build xdplimit: %w\n%s", err, output)
	}
	return path, os.Chmod(buildDir, 0o755)
})
