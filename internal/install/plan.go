package install

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/aymanbagabas/go-udiff"
	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/atomicfile"
)

// Change is what happens to one file. Content that is nil means that there is no file.
type Change struct {
	Path     string // under the root
	Old, New []byte
}

func same(a, b []byte) bool { return bytes.Equal(a, b) && (a == nil) == (b == nil) }

// Plan is what an install or uninstall would do. Making one changes nothing.
type Plan struct {
	Changes []Change
	Notes   []string // what the operator should know, or do next
	root    Root
}

// Diff shows the changes as a unified diff.
func (p *Plan) Diff() string {
	var out strings.Builder
	for _, c := range p.Changes {
		label := func(content []byte) string {
			if content == nil {
				return os.DevNull
			}
			return p.root.show(c.Path)
		}
		out.WriteString(udiff.Unified(label(c.Old), label(c.New), string(c.Old), string(c.New)))
	}
	return out.String()
}

// Summary has a line for each change.
func (p *Plan) Summary() string {
	var out strings.Builder
	for _, c := range p.Changes {
		verb := "changed"
		if c.Old == nil {
			verb = "created"
		} else if c.New == nil {
			verb = "removed"
		}
		fmt.Fprintln(&out, verb, p.root.show(c.Path))
	}
	return out.String()
}

// Apply makes every change, each of them atomically. After an error it takes them all back.
func (p *Plan) Apply() error {
	var madeDirs []string
	for i, c := range p.Changes {
		err := p.write(c, &madeDirs)
		if err == nil {
			continue
		}
		var stuck error
		for _, done := range slices.Backward(p.Changes[:i]) {
			stuck = errors.Join(stuck, p.write(Change{done.Path, done.New, done.Old}, &madeDirs))
		}
		for _, dir := range slices.Backward(madeDirs) {
			_ = os.Remove(dir) // an empty directory does no harm
		}
		if stuck != nil {
			return fmt.Errorf("%w; and the earlier changes could not be taken back: %w", err, stuck)
		}
		return fmt.Errorf("%w; nothing was changed", err)
	}
	for _, dir := range []string{hooksDir, receiptDir, ownDir} {
		if parent, err := p.root.Resolve(filepath.Dir(dir)); err == nil && slices.ContainsFunc(p.Changes, func(c Change) bool { return c.New == nil }) {
			_ = unix.Rmdir(filepath.Join(parent, filepath.Base(dir))) // only if it is empty
		}
	}
	return nil
}

func (p *Plan) write(c Change, madeDirs *[]string) error {
	if now, err := p.root.read(c.Path); err != nil {
		return err
	} else if !same(now, c.Old) {
		return fmt.Errorf("%q has just been changed by something else; try again", p.root.show(c.Path))
	}
	path, err := p.root.Resolve(c.Path)
	if err == nil && c.New == nil {
		err = os.Remove(path)
	} else if err == nil {
		var made []string
		made, err = atomicfile.MakeDirs(filepath.Dir(path))
		if *madeDirs = append(*madeDirs, made...); err == nil {
			err = atomicfile.Write(path, c.New, func(file *os.File) error { return errors.Join(inherit(file, path), file.Sync()) })
		}
	}
	if err != nil {
		return fmt.Errorf("write %q: %w", p.root.show(c.Path), cause(err))
	}
	return nil
}

// inherit gives a file the owner, mode, ACL and SELinux label of the one that it will replace.
func inherit(file *os.File, from string) error {
	var stat syscall.Stat_t
	if err := syscall.Stat(from, &stat); errors.Is(err, fs.ErrNotExist) {
		return file.Chmod(0o644)
	} else if err != nil {
		return err
	}
	err := errors.Join(file.Chown(int(stat.Uid), int(stat.Gid)), file.Chmod(fs.FileMode(stat.Mode).Perm()))
	value := make([]byte, 64<<10)
	for _, name := range []string{"system.posix_acl_access", "security.selinux"} {
		if n, missing := unix.Getxattr(from, name, value); missing == nil {
			if failed := unix.Fsetxattr(int(file.Fd()), name, value[:n], 0); !errors.Is(failed, errors.ErrUnsupported) {
				err = errors.Join(err, failed)
			}
		}
	}
	return err
}
