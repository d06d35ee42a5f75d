package region

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const scratchPrefix = ".scratch-"

// Store is a directory of regions.
type Store struct {
	dir string
}

// NewStore returns the store under stateDir. Nothing is made until a region is.
func NewStore(stateDir string) (Store, error) {
	stateDir, err := filepath.Abs(stateDir)
	return Store{filepath.Join(stateDir, "regions")}, err
}

// A counted repeat would add a millisecond to the start of every hook.
var plainID = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]*$`)

// Region returns the place of a container's region. An ID that is not a plain file name is hashed.
func (s Store) Region(id string) Region {
	if len(id) > 128 || !plainID.MatchString(id) {
		id = fmt.Sprintf("_%x", sha256.Sum256([]byte(id)))
	}
	return Region{filepath.Join(s.dir, id)}
}

// Create makes a region, whole or not at all. Called again with the same limits, it leaves the
// region and its ledger as they are.
func (s Store) Create(owner Owner, limits []Limit, policy Policy) (Region, error) {
	region := s.Region(owner.ID)
	err := s.create(region, owner, limits, policy)
	if errors.Is(err, fs.ErrExist) {
		var found []Limit
		if found, err = region.Limits(); err == nil && !slices.Equal(found, limits) {
			return Region{}, fmt.Errorf("container %q is already fenced with other limits; remove it first", owner.ID)
		}
	}
	if err != nil {
		return Region{}, fmt.Errorf("make a region: %w; the state directory must be writable by this user alone, and have room", err)
	}
	return region, nil
}

func (s Store) create(region Region, owner Owner, limits []Limit, policy Policy) error {
	for _, dir := range []string{filepath.Dir(s.dir), s.dir} {
		if err := MakePrivate(dir); err != nil {
			return err
		}
	}
	lock, err := LockDir(s.dir, unix.LOCK_SH)
	if err != nil {
		return err
	}
	defer lock.Close()
	scratch, err := os.MkdirTemp(s.dir, scratchPrefix)
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(scratch) }() // gone already, unless we failed
	if err := (Region{scratch}).write(owner, limits, policy); err != nil {
		return err
	}
	return os.Rename(scratch, region.Dir)
}

// MakePrivate makes a directory that others can pass through but neither list nor change.
func MakePrivate(dir string) error {
	if _, err := os.Lstat(dir); errors.Is(err, fs.ErrNotExist) {
		if err := os.MkdirAll(dir, 0o711); err != nil {
			return err
		}
		if err := checkPrivate(dir); err != nil {
			return err
		}
		return os.Chmod(dir, 0o711)
	}
	return checkPrivate(dir)
}

// checkPrivate guards against a directory or link that another user made first, as in /dev/shm.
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
	}
	return nil
}

// Remove deletes a region if it exists. Processes that have it mounted or mapped keep their files.
func (s Store) Remove(region Region) error {
	// The rename makes it vanish at once, so a crash never leaves half a region under its name.
	doomed := filepath.Join(s.dir, scratchPrefix+filepath.Base(region.Dir))
	if err := os.RemoveAll(doomed); err != nil {
		return err
	}
	if err := os.Rename(region.Dir, doomed); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.RemoveAll(doomed)
}

// RemoveScratch deletes what processes left that were killed while making or removing a region. It
// does nothing while a region is being made.
func (s Store) RemoveScratch() error {
	lock, err := LockDir(s.dir, unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EWOULDBLOCK) {
		return nil
	} else if err != nil {
		return err
	}
	defer lock.Close()
	names, err := lock.Readdirnames(0)
	for _, name := range names {
		if strings.HasPrefix(name, scratchPrefix) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(s.dir, name)))
		}
	}
	return err
}

// LockDir takes a flock on a directory, until the file is closed.
func LockDir(path string, how int) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), how); err != nil {
		_ = dir.Close()
		return nil, fmt.Errorf("lock %q: %w", path, err)
	}
	return dir, nil
}

// List returns every region.
func (s Store) List() ([]Region, error) {
	entries, err := os.ReadDir(s.dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var regions []Region
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), scratchPrefix) {
			regions = append(regions, Region{filepath.Join(s.dir, entry.Name())})
		}
	}
	return regions, nil
}
