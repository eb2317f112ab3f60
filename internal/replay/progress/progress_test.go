package progress

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openTerminal(t *testing.T) (screen *os.File, shown *bufio.Reader) {
	t.Helper()
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	must(t, err)
	t.Cleanup(func() { master.Close() })
	must(t, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(master.Fd()), unix.TIOCGPTN)
	must(t, err)
	screen, err = os.OpenFile(fmt.Sprintf("/dev/pts/%d", number), os.O_RDWR|unix.O_NOCTTY, 0)
	must(t, err)
	t.Cleanup(func() { screen.Close() })
	return screen, bufio.NewReader(master)
}

func readHalf(t *testing.T, size int64, screen io.Writer) {
	t.Helper()
	watched, erase := Watch(strings.NewReader(strings.Repeat("x", 2e6)), size, screen)
	_, err := io.ReadFull(watched, make([]byte, 1e6))
	must(t, err)
	erase()
}

func TestATerminalGetsABarThatIsErased(t *testing.T) {
	for size, want := range map[int64]string{
		2e6: "[###############               ]  50%  1.0 of 2.0 MB",
		0:   "1.0 MB read",
	} {
		screen, shown := openTerminal(t)
		readHalf(t, size, screen)
		fmt.Fprint(screen, "$")
		if got, err := shown.ReadString('$'); got != eraseLine+want+eraseLine+"$" {
			t.Errorf("got %q, %v", got, err)
		}
	}
}

func TestAPipeGetsNothing(t *testing.T) {
	r, w, err := os.Pipe()
	must(t, err)
	defer r.Close()
	readHalf(t, 2e6, w)
	w.Close()
	if got, err := io.ReadAll(r); len(got) > 0 || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
}
