package region

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/gpu"
)

// neighboursPath leads from a region to the directory in which the fences of one state directory find each other.
// That has a directory for each GPU, with hard links to the limits and the activity of every fence on it. Any user
// of a container must be able to write its activity, so the directory above keeps other users of the host out.
const neighboursPath = "../../neighbours/gpus"

// Neighbours is the directory that a fence reads its neighbours from.
type Neighbours struct {
	Dir string
}

// Neighbours returns the directory of the region's neighbours, which must be mounted read-only.
func (r Region) Neighbours() Neighbours { return Neighbours{filepath.Join(r.Dir, neighboursPath)} }

// ID names a fence to its neighbours. It is random, because the name of a command's region is a secret. The
// regions of the first release have 0.
type ID uint64

func (id ID) String() string { return fmt.Sprintf("%016x", uint64(id)) }

func newID() ID {
	var bytes [8]byte
	_, _ = rand.Read(bytes[:]) // It never fails.
	return ID(binary.NativeEndian.Uint64(bytes[:]) | 1)
}

// ID reads the name by which the region's neighbours know it.
func (r Region) ID() (ID, error) {
	stored, err := r.readLimits()
	if err != nil {
		return 0, err
	}
	return ID(stored.ID), nil
}

func (n Neighbours) dirOf(uuid gpu.UUID) string { return filepath.Join(n.Dir, uuid.String()) }

// Publish shows the region to the other fences on its GPUs.
func (r Region) Publish() error {
	stored, err := r.readLimits()
	if err != nil || stored.Header.GPUCount == 0 {
		return err
	}
	n := r.Neighbours()
	for _, limit := range stored.GPUs[:stored.Header.GPUCount] {
		if err := n.makeDirOf(limit.UUID); err != nil {
			return err
		}
		base := filepath.Join(n.dirOf(limit.UUID), ID(stored.ID).String())
		// A library looks for the limits, so they come last.
		if err := os.Link(r.Path(ActivityFile), base+activitySuffix); err != nil {
			return err
		}
		if err := os.Link(r.Path(LimitsFile), base+limitsSuffix); err != nil {
			return err
		}
	}
	return n.notify()
}

// Withdraw undoes Publish. What it cannot remove does no harm, and is left to Prune.
func (r Region) Withdraw() {
	stored, err := r.readLimits()
	if err != nil || stored.ID == 0 || stored.Header.GPUCount == 0 {
		return
	}
	n := r.Neighbours()
	for _, limit := range stored.GPUs[:stored.Header.GPUCount] {
		_ = unlink(filepath.Join(n.dirOf(limit.UUID), ID(stored.ID).String()))
	}
	_ = n.notify()
}

func unlink(base string) error {
	return errors.Join(os.RemoveAll(base+limitsSuffix), os.RemoveAll(base+activitySuffix))
}

// Prune removes the links of regions that went without a Withdraw, as those do that the first release's hook removes.
func (n Neighbours) Prune() error {
	paths, err := fs.Glob(os.DirFS(n.Dir), "*/*"+activitySuffix)
	byName := map[string][]string{}
	for _, path := range paths {
		byName[filepath.Base(path)] = append(byName[filepath.Base(path)], filepath.Join(n.Dir, path))
	}
	for _, links := range byName {
		var stat unix.Stat_t
		if unix.Lstat(links[0], &stat) != nil || int(stat.Nlink) > len(links) { // One more link is the region's own.
			continue
		}
		for _, link := range links {
			err = errors.Join(err, unlink(strings.TrimSuffix(link, activitySuffix)))
		}
		err = errors.Join(err, n.notify())
	}
	return err
}

// notify makes every library list its neighbours again. They map the file, so it is never replaced or shortened.
func (n Neighbours) notify() error {
	return writeFile(filepath.Join(n.Dir, generationFile), 0, bytesOf(new(newID())), 0o644)
}

// SharedPaths returns what the neighbours of a fence with some limits must be allowed to read.
func (r Region) SharedPaths(list []Limit) []string {
	n := r.Neighbours()
	paths := []string{r.Path(LimitsFile), r.Path(ActivityFile), n.Dir, filepath.Join(n.Dir, generationFile)}
	for _, limit := range list {
		paths = append(paths, n.dirOf(limit.GPU))
	}
	return paths
}

// makeDirOf makes a GPU's directory. Its mode is set last, so one that has that mode needs nothing more.
func (n Neighbours) makeDirOf(uuid gpu.UUID) error {
	if info, err := os.Lstat(n.dirOf(uuid)); err == nil && info.Mode() == fs.ModeDir|0o755 {
		return nil
	}
	if err := errors.Join(makeDir(filepath.Dir(n.Dir), 0o700), makeDir(n.Dir, 0o755)); err != nil {
		return err
	}
	return makeDir(n.dirOf(uuid), 0o755)
}

// makeDir sets the mode whatever the umask.
func makeDir(path string, mode os.FileMode) error {
	if err := os.Mkdir(path, mode); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return os.Chmod(path, mode)
}
