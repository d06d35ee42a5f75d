// Package atomicfile writes files that others read meanwhile. They see the old content or the new.
package atomicfile

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// Write replaces a file. finish gives the new one its mode, and syncs it if it must outlast a power
// failure. Until it is whole it has a name that no runtime's pattern matches.
func Write(path string, content []byte, finish func(*os.File) error) error {
	temp, err := os.CreateTemp(filepath.Dir(path), ".gpufence-*.tmp")
	if err != nil {
		return err
	}
	return commit(temp, path, content, finish)
}

// WriteJSON replaces a private file that has one writer at a time. Its temporary name is fixed, so
// writers that are killed leave one file behind at most.
func WriteJSON(path string, value any) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	// O_NONBLOCK spares package os four calls of fcntl.
	temp, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC|syscall.O_NONBLOCK, 0o600)
	if err != nil {
		return err
	}
	return commit(temp, path, content, func(file *os.File) error { return file.Chmod(0o600) })
}

// commit fills the temporary file and renames it. After an error it removes that file.
func commit(temp *os.File, path string, content []byte, finish func(*os.File) error) (err error) {
	defer func() {
		if err != nil {
			_ = temp.Close() // The first error is the one to report.
			_ = os.Remove(temp.Name())
		}
	}()
	if _, err := temp.Write(content); err != nil {
		return err
	}
	if err := finish(temp); err != nil {
		return err
	}
	if err := temp.Close(); err != nil {
		return err
	}
	return os.Rename(temp.Name(), path)
}

// MakeDirs makes a directory and its parents, and returns those that it made, outermost first. It
// ignores the umask, since rootless runtimes must be able to read what root installs.
func MakeDirs(dir string) ([]string, error) {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	made, err := MakeDirs(filepath.Dir(dir))
	if err != nil {
		return made, err
	}
	err = os.Mkdir(dir, 0o755)
	if errors.Is(err, fs.ErrExist) { // Another process has just made it.
		return made, nil
	}
	if err != nil {
		return made, err
	}
	return append(made, dir), os.Chmod(dir, 0o755)
}
