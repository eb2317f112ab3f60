package api

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"

	"github.com/xdplimit/xdplimit/client"
)

// These keep applications from using up the agent's memory and descriptors.
const (
	maxReport         = 4 << 10
	maxAppConnections = 256
)

// NewAppServer returns the server of the applications' socket, which offers report and nothing else.
func NewAppServer(report func(client.ReportRequest) error, patience time.Duration, log *slog.Logger) *http.Server {
	mux := http.NewServeMux()
	mux.Handle("POST /v1/report", exchange(maxReport, func(request client.ReportRequest) (client.Empty, error) {
		return client.Empty{}, report(request)
	}))
	mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		fail(w, client.Errorf(client.Refused, "this socket takes only POST /v1/report: use the agent's main socket"))
	})
	return newServer(mux, patience, log)
}

// ListenForApps is Listen for a socket that one group can use too. The group is a name or a number.
func ListenForApps(ctx context.Context, path, group string) (net.Listener, error) {
	gid, err := groupID(group)
	if err != nil {
		return nil, fmt.Errorf("%w; give --app-group the name or the number of a group", err)
	}
	var listener net.Listener
	if err = prepareFolder(filepath.Dir(path), gid); err == nil {
		listener, err = listen(ctx, path)
	}
	if err != nil {
		return nil, fmt.Errorf("open the socket %s: %w; choose another path with --app-socket", path, err)
	}
	if err = os.Lchown(path, -1, int(gid)); err == nil {
		err = os.Chmod(path, 0o660)
	}
	if err != nil {
		listener.Close()
		return nil, fmt.Errorf("open the socket to the group %s: %w; make the agent a member of that group, "+
			"as with SupplementaryGroups=%[1]s in its systemd unit", group, err)
	}
	return netutil.LimitListener(listener, maxAppConnections), nil
}

func groupID(group string) (uint32, error) {
	if _, err := strconv.Atoi(group); err != nil {
		found, err := user.LookupGroup(group)
		if err != nil {
			return 0, err
		}
		group = found.Gid
	}
	gid, err := strconv.ParseUint(group, 10, 32)
	return uint32(gid), err
}

// prepareFolder makes the socket's folder if it is missing. It opens up none that is there already.
func prepareFolder(dir string, gid uint32) error {
	err := os.Mkdir(dir, 0o755)
	if err == nil {
		err = os.Chmod(dir, 0o755) // whatever the umask
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return err
	}
	if dir, err = filepath.EvalSymlinks(dir); err != nil {
		return err
	}
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if err := checkFolder(dir, gid); err != nil {
			return err
		}
	}
	return nil
}

// checkFolder wants a folder that the group can pass through, and in which no other user can swap the socket for a
// link to a file that the agent would then open up.
func checkFolder(dir string, gid uint32) error {
	var stat unix.Stat_t
	if err := unix.Stat(dir, &stat); err != nil {
		return fmt.Errorf("look at %s: %w", dir, err)
	}
	search := uint32(unix.S_IXOTH)
	if stat.Gid == gid {
		search = unix.S_IXGRP
	}
	foreign := stat.Uid != 0 && int(stat.Uid) != os.Geteuid()
	switch {
	case stat.Mode&search == 0:
		return fmt.Errorf("the folder %s is closed to the group", dir)
	case foreign, stat.Mode&(unix.S_IWGRP|unix.S_IWOTH) != 0 && stat.Mode&unix.S_ISVTX == 0:
		return fmt.Errorf("other users can write to the folder %s", dir)
	}
	return nil
}
