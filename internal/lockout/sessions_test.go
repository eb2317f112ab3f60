package lockout

import (
	"bufio"
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplimit/xdplimit/internal/netlab"
	"github.com/xdplimit/xdplimit/internal/testnet"
)

const sshPort = 2222

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// lab is a server and a client, with the files that OpenSSH needs. The accounts exist only for its sshd.
type lab struct {
	*netlab.Pair
	t   *testing.T
	dir string
}

func newLab(t *testing.T) *lab {
	t.Helper()
	l := &lab{Pair: testnet.NewPair(t), t: t, dir: t.TempDir()}
	for _, key := range []string{"host-key", "key"} {
		testnet.Run(t, l.Client, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", l.path(key))
	}
	for name, content := range map[string]string{
		"passwd":  "root:*:0:0::/:/bin/sh\nsshd:*:990:65534::/run/sshd:/bin/false\nann:*:4242:65534::/:/bin/sh\n",
		"shadow":  "root:*:::::::\nann:*:::::::\n",
		"askpass": "#!/bin/sh\necho ready >&2\nwhile kill -0 $PPID; do sleep 0.2; done\n",
		"config": "Port " + strconv.Itoa(sshPort) + "\nHostKey " + l.path("host-key") +
			"\nAuthorizedKeysFile /run/key.pub\nStrictModes no\nUsePAM no" +
			"\nPidFile none\nPermitRootLogin yes\nGatewayPorts yes\n",
	} {
		must(t, os.WriteFile(l.path(name), []byte(content), 0o755))
	}
	return l
}

func (l *lab) path(name string) string { return filepath.Join(l.dir, name) }

// sshd returns the command for a server with mounts of its own, so that it leaves no trace on the machine.
func (l *lab) sshd(mode string) *exec.Cmd {
	program, err := exec.LookPath("sshd")
	if err != nil {
		program = "/usr/sbin/sshd" // from Debian's openssh-server
	}
	const script = `mount -t tmpfs -o mode=755 run /run; mount -t tmpfs log /var/log; mkdir -m 755 /run/sshd
		install -m 644 key.pub /run; mount --bind shadow /etc/shadow; mount --bind passwd /etc/passwd
		exec "$@"`
	cmd := exec.CommandContext(
		l.t.Context(),
		"unshare",
		"--mount",
		"sh",
		"-ec",
		script,
		"-",
		program,
		mode,
		"-e",
		"-f",
		l.path("config"),
	)
	cmd.Dir = l.dir
	return cmd
}

// start runs a command until the test ends, and returns once it has printed the text.
func (l *lab) start(n *netlab.Namespace, cmd *exec.Cmd, text string) {
	l.t.Helper()
	output, input, err := os.Pipe()
	must(l.t, err)
	if cmd.Stderr = input; cmd.Stdout == nil {
		cmd.Stdout = input
	}
	must(l.t, errors.Join(n.Start(cmd), input.Close(), output.SetReadDeadline(time.Now().Add(time.Minute))))
	l.t.Cleanup(func() {
		_ = cmd.Wait() // the test's context has killed it
		must(l.t, output.Close())
	})
	var printed []string
	for lines := bufio.NewScanner(output); lines.Scan(); {
		if printed = append(printed, lines.Text()); strings.Contains(lines.Text(), text) {
			return
		}
	}
	l.t.Fatalf("%s did not print %q:\n%s", cmd, text, strings.Join(printed, "\n"))
}

func (l *lab) serve() { l.start(l.Server, l.sshd("-D"), "Server listening on :: port") }

// ssh returns once the client or the remote command has printed "ready".
func (l *lab) ssh(user string, from, to netip.Addr, args ...string) {
	l.t.Helper()
	cmd := exec.CommandContext(l.t.Context(), "ssh", append([]string{
		"-F", "none", "-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null", "-o", "IdentityAgent=none",
		"-i", l.path("key"), "-b", from.String(), "-p", strconv.Itoa(sshPort), "-l", user, to.String(),
	}, args...)...)
	cmd.Env = append(os.Environ(), "SSH_ASKPASS_REQUIRE=force", "SSH_ASKPASS="+l.path("askpass"))
	_, err := cmd.StdinPipe()
	must(l.t, err)
	l.start(l.Client, cmd, "ready")
}

const shell = "echo ready; exec cat"

// find calls Find with no capabilities but the agent's three and the extra ones.
func (l *lab) find(extra ...int) (host Host, err error) {
	must(l.t, l.Server.Do(func() error {
		header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		var all [2]unix.CapUserData
		must(l.t, unix.Capget(&header, &all[0]))
		few := all
		few[0].Effective, few[1].Effective = 0, 0
		for _, c := range append(extra, unix.CAP_BPF, unix.CAP_NET_ADMIN, unix.CAP_PERFMON) {
			few[c/32].Effective |= 1 << (c % 32)
		}
		must(l.t, unix.Capset(&header, &few[0]))
		host, err = Find()
		return unix.Capset(&header, &all[0])
	}))
	return host, err
}

// wantSessions takes "USER FROM TO" for each session, in order.
func (l *lab) wantSessions(want ...string) {
	l.t.Helper()
	// A client can learn of its login before sshd has changed its title.
	var got []string
	for deadline := time.Now().Add(20 * time.Second); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		host, err := l.find(unix.CAP_SYS_PTRACE)
		must(l.t, err)
		got = nil
		for _, s := range host.Sessions {
			got = append(got, s.User+" "+s.Remote.Addr().String()+" "+s.Local.String())
		}
		if slices.Sort(got); slices.Equal(got, want) {
			return
		}
	}
	l.t.Fatalf("found %q\nwant  %q", got, want)
}

func TestLoggedInSessionsAreFound(t *testing.T) {
	l, v4, v6 := newLab(t), netlab.IPv4, netlab.IPv6
	l.serve()
	l.ssh("ann", v4.Clients[0], v4.Server, "-tt", shell)
	l.ssh("ann", v6.Clients[0], v6.Server, shell)
	l.ssh("ann", v4.Clients[1], v4.Server, "-N", "-o", "PermitLocalCommand=yes", "-o", "LocalCommand=echo ready")
	l.ssh("root", v6.Clients[1], v6.Server, "-tt", shell)

	// Whoever calls a port that a session forwards has not logged in.
	listener, err := l.Client.ListenTCP(netip.MustParseAddrPort("127.0.0.1:80"))
	must(t, err)
	defer listener.Close()
	l.ssh("root", v4.Clients[2], v4.Server, "-R", "8080:127.0.0.1:80", shell)
	visitor, err := l.Client.DialTCP(t.Context(), v4.Clients[3], netip.AddrPortFrom(v4.Server, 8080))
	must(t, err)
	defer visitor.Close()
	forwarded, err := listener.Accept()
	must(t, err)
	defer forwarded.Close()

	l.wantSessions(
		"ann 192.0.2.10 192.0.2.1:2222",
		"ann 192.0.2.11 192.0.2.1:2222",
		"ann 2001:db8:10::1 [2001:db8::1]:2222",
		"root 192.0.2.12 192.0.2.1:2222",
		"root 2001:db8:11::1 [2001:db8::1]:2222",
	)

	if _, err := l.find(); !errors.Is(err, ErrCannotTell) || !strings.Contains(err.Error(), "CAP_SYS_PTRACE") {
		t.Fatalf("without CAP_SYS_PTRACE: %v", err)
	}
}

func TestSocketActivatedSessionIsFound(t *testing.T) {
	l := newLab(t)
	listener, err := l.Server.ListenTCP(netip.AddrPortFrom(netip.IPv6Unspecified(), sshPort))
	must(t, err)
	defer listener.Close()
	sshd, started := l.sshd("-i"), make(chan error, 1)
	go func() {
		started <- func() error {
			conn, err := listener.AcceptTCP()
			if err != nil {
				return err
			}
			socket, err := conn.File()
			if err != nil {
				return err
			}
			sshd.Stdin, sshd.Stdout = socket, socket
			return errors.Join(l.Server.Start(sshd), socket.Close(), conn.Close())
		}()
	}()
	l.ssh("ann", netlab.IPv4.Clients[0], netlab.IPv4.Server, shell)
	must(t, <-started)
	t.Cleanup(func() { _ = sshd.Wait() }) // the test's context has killed it
	l.wantSessions("ann 192.0.2.10 192.0.2.1:2222")
}

func TestConnectionsThatHaveNotLoggedInDoNotCount(t *testing.T) {
	l, v4 := newLab(t), netlab.IPv4
	l.serve()
	silent, err := l.Client.DialTCP(t.Context(), v4.Clients[0], netip.AddrPortFrom(v4.Server, sshPort))
	must(t, err)
	defer silent.Close()
	for _, user := range []string{"root", "ann", "ann@notty"} {
		l.ssh(user, v4.Clients[1], v4.Server, "-o", "PreferredAuthentications=password")
	}
	l.ssh("ann", v4.Clients[2], v4.Server, shell)
	l.wantSessions("ann 192.0.2.12 192.0.2.1:2222")
}

// The impostor has sshd's name, a session's title and a connection that root accepted. As root, it stands for a
// set-user-ID program that a user ran through a link.
func TestImpostorsDoNotCount(t *testing.T) {
	l, v4 := newLab(t), netlab.IPv4
	listener, err := l.Server.ListenTCP(netip.AddrPortFrom(v4.Server, sshPort))
	must(t, err)
	defer listener.Close()
	caller, err := l.Client.DialTCP(t.Context(), v4.Clients[0], netip.AddrPortFrom(v4.Server, sshPort))
	must(t, err)
	defer caller.Close()
	conn, err := listener.AcceptTCP()
	must(t, err)
	defer conn.Close()
	socket, err := conn.File()
	must(t, err)
	defer socket.Close()

	must(t, errors.Join(os.Chmod(filepath.Dir(l.dir), 0o755), os.Chmod(l.dir, 0o755), os.Mkdir(l.path("copy"), 0o755)))
	must(t, os.Symlink("/bin/cat", l.path("sshd")))
	testnet.Run(t, l.Server, "install", "/bin/cat", l.path("copy/sshd"))
	for program, user := range map[string]uint32{"sshd": 0, "copy/sshd": 4242} {
		cmd := exec.CommandContext(t.Context(), l.path(program))
		cmd.Args, cmd.ExtraFiles = []string{"sshd: root@pts/0"}, []*os.File{socket}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: user, Gid: 65534}}
		stdin, err := cmd.StdinPipe()
		must(t, err)
		_, err = stdin.Write([]byte("ready\n"))
		must(t, err)
		l.start(l.Server, cmd, "ready")

		processes, err := sshProcesses()
		must(t, err)
		if processes[cmd.Process.Pid].user != "root" {
			t.Fatalf("%s does not even look like a session", program)
		}
	}
	l.wantSessions()
}

// In a container that shares only the host's network, the test binary sees connections but no sshd.
func TestHiddenProcessesAreReported(t *testing.T) {
	if os.Getpid() == 1 {
		if _, err := Find(); !errors.Is(err, ErrCannotTell) || !strings.Contains(err.Error(), "hostPID") {
			t.Fatalf("got %v", err)
		}
		return
	}
	l := newLab(t)
	l.serve()
	l.ssh("ann", netlab.IPv4.Clients[0], netlab.IPv4.Server, shell)
	testnet.Run(t, l.Server, "unshare", "--pid", "--fork", "--mount-proc", os.Args[0], "-test.run=^"+t.Name()+"$")
}

func TestTitles(t *testing.T) {
	for title, want := range map[string]string{
		"sshd: ann@pts/0":                  "ann",
		"sshd-session: ann@pts/0,pts/12":   "ann",
		"sshd-session: ann@notty":          "ann",
		"sshd-session: ann [postauth]":     "ann",
		"sshd: ann@corp.example@pts/3    ": "ann@corp.example",
		"sshd: root":                       "root",
		"sshd: root@internal-sftp":         "root",
		"sshd: ann [priv]":                 "",
		"sshd: ann [net]":                  "",
		"sshd: unknown [pam]":              "",
		"sshd-session: [accepted]":         "",
		"sshd: /usr/sbin/sshd [listener]":  "",
		"/usr/sbin/sshd -D -R":             "",
	} {
		if got := loggedInUser(title); got != want {
			t.Errorf("%q shows %q as logged in, want %q", title, got, want)
		}
	}
}
