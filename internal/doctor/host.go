package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"
)

// findProcess returns the ID of a process by the kernel's name for it, which is cut to 15 bytes.
func (d *doctor) findProcess(name *regexp.Regexp) (pid string) {
	entries, _ := fs.ReadDir(d.Root, "/proc") // with no /proc, nothing is found
	for _, entry := range entries {
		if comm, _ := fs.ReadFile(d.Root, "/proc/"+entry.Name()+"/comm"); entry.IsDir() && name.Match(comm) {
			return entry.Name()
		}
	}
	return ""
}

var mpsName = regexp.MustCompile(`^nvidia-cuda-mps`)

func (d *doctor) checkMPS() {
	if pid := d.findProcess(mpsName); pid != "" {
		d.add("mps", Warn, "MPS runs as process "+pid+", and limits on its clients are untested",
			"keep fenced containers away from its pipe directory, or stop it: echo quit | nvidia-cuda-mps-control")
	} else {
		d.add("mps", OK, "not running", "")
	}
}

func (d *doctor) checkSELinux() {
	if enforce, _ := fs.ReadFile(d.Root, "/sys/fs/selinux/enforce"); strings.TrimSpace(string(enforce)) == "1" {
		d.add("selinux", Warn, "enforcing, so a confined container may be denied the library or its ledger",
			"check that nvidia-smi in a fenced container shows the limit; if not, see ausearch -m avc, or run it with --security-opt label=disable")
	} else {
		d.add("selinux", OK, "not enforcing", "")
	}
}

// fileSystem describes the one that a directory is on, or will be made on.
func (d *doctor) fileSystem(dir string) (stat unix.Statfs_t, err error) {
	if dir, err = d.Root.Resolve(dir); err != nil {
		return stat, err
	}
	info, err := os.Stat(dir)
	for ; errors.Is(err, fs.ErrNotExist); info, err = os.Stat(dir) {
		dir = filepath.Dir(dir)
	}
	if err == nil && !info.IsDir() {
		err = fmt.Errorf("%q is not a directory", dir)
	}
	if err == nil {
		err = unix.Statfs(dir, &stat)
	}
	if err == nil && stat.Flags&unix.ST_RDONLY != 0 {
		err = fmt.Errorf("%q is read-only", dir)
	}
	return stat, err
}

func (d *doctor) checkDirectories() {
	switch stat, err := d.fileSystem(d.settings.StateDir); {
	case err != nil:
		d.add("state-dir", Fail, err.Error(), "set stateDir to a directory on a tmpfs")
	case stat.Type != unix.TMPFS_MAGIC && stat.Type != unix.RAMFS_MAGIC:
		d.add("state-dir", Warn, d.settings.StateDir+" is on a disk, so ledgers cause writes and outlast a reboot", "set stateDir to a directory on a tmpfs")
	default:
		d.add("state-dir", OK, d.settings.StateDir, "")
	}
	const fix = "set libraryDir to a writable directory that is not mounted noexec"
	switch stat, err := d.fileSystem(d.settings.LibraryDir); {
	case err != nil:
		d.add("library-dir", Fail, err.Error(), fix)
	case stat.Flags&unix.ST_NOEXEC != 0:
		d.add("library-dir", Fail, d.settings.LibraryDir+" is mounted noexec, so containers cannot load the library", fix)
	default:
		d.add("library-dir", OK, d.settings.LibraryDir, "")
	}
}
