package loader

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const systemBPFFS = "/sys/fs/bpf"

// A mount's source is free text. Ours says who made the mount, which no crash can lose.
const (
	mountSource          = "xdplimit"
	mountSourceOwnFolder = "xdplimit-own-folder" // we made the mount point as well
)

// OnBPFFS reports whether path is on a BPF filesystem, or would be once created.
func OnBPFFS(path string) bool {
	var stat unix.Statfs_t
	err := unix.Statfs(path, &stat)
	if parent := filepath.Dir(path); err != nil && parent != path {
		return OnBPFFS(parent)
	}
	return err == nil && stat.Type == unix.BPF_FS_MAGIC
}

// mountBPFFS sees to it that pinDir is on bpffs. It mounts one in the usual place if that serves,
// and otherwise on pinDir itself, but never over anybody's files.
func mountBPFFS(pinDir string) error {
	if OnBPFFS(pinDir) {
		return nil
	}
	target := pinDir
	if strings.HasPrefix(pinDir, systemBPFFS+"/") {
		target = systemBPFFS
	}
	if err := mountOn(target); err != nil {
		return fmt.Errorf("%s is not on a BPF filesystem, and mounting one on %s failed: %w; "+
			"run `mount -t bpf bpf %s` as root and keep --pin-dir below it", pinDir, target, err, systemBPFFS)
	}
	return nil
}

func mountOn(target string) error {
	source := mountSource
	if _, err := os.Stat(target); errors.Is(err, fs.ErrNotExist) {
		source = mountSourceOwnFolder
	}
	if err := os.MkdirAll(target, 0o700); err != nil {
		return err
	}
	// Two agents that start together must not each mount their own, and so miss each other's lock.
	dir, err := lockFolder(target, unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer dir.Close()
	if OnBPFFS(target) {
		return nil
	}
	if names, _ := dir.Readdirnames(1); len(names) > 0 {
		return errors.New("the folder is not empty")
	}
	err = unix.Mount(source, target, "bpf", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=0700")
	if err != nil && source == mountSourceOwnFolder {
		_ = unix.Rmdir(target)
	}
	return err
}

// ownMount returns the bpffs that holds path if an agent mounted it, and otherwise nil.
func ownMount(path string) *procfs.MountInfo {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return nil
	}
	device := fmt.Sprintf("%d:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev))
	mounts, _ := procfs.GetMounts() // without /proc, no mount is known to be ours
	for _, mount := range mounts {
		if mount.MajorMinorVer == device && mount.FSType == "bpf" && strings.HasPrefix(mount.Source, mountSource) {
			return mount
		}
	}
	return nil
}

// unmountIfOwn undoes a mount that was made for this pin folder alone, once it is empty. The one in
// the usual place stays, since other programs may have come to rely on it.
func unmountIfOwn(pinDir string) {
	mount := ownMount(pinDir)
	if mount == nil || pinDir == systemBPFFS {
		return
	}
	// Only the kernel's own entries, such as progs.debug, have a dot.
	isPin := func(entry fs.DirEntry) bool { return !strings.Contains(entry.Name(), ".") }
	if entries, err := os.ReadDir(pinDir); err != nil || slices.ContainsFunc(entries, isPin) {
		return
	}
	if unix.Unmount(pinDir, unix.MNT_DETACH) == nil && mount.Source == mountSourceOwnFolder {
		_ = unix.Rmdir(pinDir)
	}
}

// mountIsVolatile reports whether an agent mounted the bpffs under pinDir in another mount
// namespace than the host's, such as that of a container or a sandboxed service.
func mountIsVolatile(pinDir string) bool {
	if ownMount(pinDir) == nil {
		return false
	}
	const hostPIDNamespace = "pid:[4026531836]" // PROC_PID_INIT_INO
	pids, _ := os.Readlink("/proc/self/ns/pid")
	ours, _ := os.Readlink("/proc/self/ns/mnt")
	inits, _ := os.Readlink("/proc/1/ns/mnt")
	return pids != hostPIDNamespace || ours != inits
}
