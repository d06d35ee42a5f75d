// Package library finds libgpufence.so and keeps the copies of it that containers mount.
package library

import (
	"bytes"
	"crypto/sha256"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/atomicfile"
	"github.com/gpufence/gpufence/internal/host"
	"github.com/gpufence/gpufence/internal/rawfile"
	"github.com/gpufence/gpufence/internal/region"
)

// Name is the library's file name.
const Name = "libgpufence.so"

// Library is the content of a library that the loader will accept. The loader skips one that it
// cannot load with only a warning, and the process then runs unfenced.
type Library struct {
	Path    string
	content []byte
}

// Load reads the library at path or, if that is empty, from the usual places.
func Load(path string) (Library, error) {
	path, err := locate(path)
	if err != nil {
		return Library{}, err
	}
	content, err := os.ReadFile(path)
	if err == nil {
		err = check(content)
	}
	if err != nil {
		return Library{}, fmt.Errorf("use the library %q: %w; reinstall gpufence, "+
			"or give the path of %s as the library setting", path, withoutPath(err), Name)
	}
	return Library{Path: path, content: content}, nil
}

func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*os.PathError](err); ok {
		return pathErr.Err
	}
	return err
}

var executable = sync.OnceValues(os.Executable)

func locate(path string) (string, error) {
	if path != "" {
		return filepath.Abs(path)
	}
	dirs := []string{"/usr/local/lib/gpufence", "/usr/lib/gpufence"}
	if self, err := executable(); err == nil {
		dirs = slices.Insert(dirs, 0, filepath.Dir(self), filepath.Join(self, "../../lib/gpufence"))
	}
	for _, dir := range dirs {
		path = filepath.Join(dir, Name)
		if _, err := os.Lstat(path); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is in none of %q; install it there, or give its path as the library setting", Name, dirs)
}

func check(content []byte) error {
	file, err := elf.NewFile(bytes.NewReader(content))
	if err != nil {
		return errors.New("not a complete ELF file")
	}
	machine := map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[runtime.GOARCH]
	if file.Machine != machine || file.Class != elf.ELFCLASS64 {
		return fmt.Errorf("built for %s, not for this machine", file.Machine)
	}
	symbols, _ := file.DynamicSymbols() // having none is reported below
	gates := slices.ContainsFunc(symbols, func(s elf.Symbol) bool {
		return s.Name == "ioctl" && s.Section != elf.SHN_UNDEF
	})
	if !gates || !bytes.Contains(content, []byte(region.Env)) {
		return errors.New("not the gpufence library")
	}
	return nil
}

// CheckExecutable refuses a path whose file system the loader may not map code from.
func CheckExecutable(path string) error {
	var stat unix.Statfs_t
	if err := unix.Statfs(path, &stat); err != nil {
		return fmt.Errorf("inspect %q: %w", path, err)
	}
	if stat.Flags&unix.ST_NOEXEC != 0 {
		return fmt.Errorf("%q is on a file system mounted noexec, where no library can be loaded; "+
			"choose another place", path)
	}
	return nil
}

// Publisher keeps a copy of the library under Dir that is named by its content. An upgrade makes a
// new copy, so it never rewrites a file that running containers have mapped.
type Publisher struct {
	Source string // as for Load
	Dir    string
}

// Publish returns the path of the current library's copy.
func (p *Publisher) Publish() (string, error) {
	source, err := locate(p.Source)
	if err != nil {
		return "", err
	}
	if host.IsRootless() { // the directory may be in a place that all users share
		if err := host.MakePrivate(p.Dir); err != nil {
			return "", fmt.Errorf("keep the library: %w; remove that, or set libraryDir", err)
		}
	}
	before := rawfile.StampOf(source)
	path := p.lastChecked(before)
	if path == "" {
		if path, err = p.copy(source); err != nil {
			return "", err
		}
		p.noteChecked(before, path)
	}
	return path, CheckExecutable(p.Dir)
}

func (p *Publisher) copy(source string) (string, error) {
	lib, err := Load(source)
	if err != nil {
		return "", err
	}
	sum := sha256.Sum256(lib.content)
	path := filepath.Join(p.Dir, fmt.Sprintf("libgpufence-%x.so", sum[:8]))
	return path, Place(path, lib.content, 0o555)
}

// Place makes sure that the file at path has this content and mode, without ever writing to a file
// that is already there.
func Place(path string, content []byte, mode os.FileMode) error {
	if info, err := os.Lstat(path); err == nil && info.Mode() == mode {
		if found, err := rawfile.Read(path); err == nil && bytes.Equal(found, content) {
			return nil
		}
	}
	_, err := atomicfile.MakeDirs(filepath.Dir(path))
	// The file is not synced, because a busy disk must not hold up a container. The next call mends a torn one.
	if err == nil {
		err = atomicfile.Write(path, content, func(file *os.File) error { return file.Chmod(mode) })
	}
	if err != nil {
		return fmt.Errorf("write %q: %w; make libraryDir a writable directory", path, withoutPath(err))
	}
	return nil
}
