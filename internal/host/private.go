package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// MakePrivate makes a directory that others can pass through but neither list nor change.
func MakePrivate(dir string) error {
	if err := checkPrivate(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(dir, 0o711); err != nil {
		return err
	}
	if err := checkPrivate(dir); err != nil {
		return err
	}
	return os.Chmod(dir, 0o711)
}

// checkPrivate refuses a directory or link that another user made first, as anyone can in /dev/shm.
func checkPrivate(dir string) error {
	for _, stat := range []func(string) (fs.FileInfo, error){os.Lstat, os.Stat} {
		info, err := stat(dir)
		if err != nil {
			return err
		}
		if !isOwn(info) {
			return fmt.Errorf("%q belongs to another user", dir)
		}
		if info.IsDir() && info.Mode()&0o002 != 0 {
			return fmt.Errorf("%q is writable by other users", dir)
		}
		if info.Mode()&fs.ModeSymlink == 0 {
			break
		}
	}
	return nil
}
