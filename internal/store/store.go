package store

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/allocation"
	"github.com/gpufence/gpufence/internal/atomicfile"
	"github.com/gpufence/gpufence/internal/host"
	"github.com/gpufence/gpufence/internal/region"
)

// Store changes one state directory.
type Store struct {
	Reader
}

// New returns the store in a state directory. It makes nothing until it has something to keep.
func New(stateDir string) (Store, error) {
	reader, err := NewReader(stateDir)
	return Store{reader}, err
}

// Audited returns the store of the containers that an audit let through with no fence. Each has a region with no
// limits there. An annotation could not mark them, because a user can write one while the daemon is away.
func (s Store) Audited() Store { return Store{readerOf(filepath.Join(s.dir, "audited"))} }

// MakeDir makes the state directory, or checks that it is this user's alone.
func (s Store) MakeDir() error {
	if err := s.makeDir(); err != nil {
		return fmt.Errorf("%w; the state directory must be writable by this user alone", err)
	}
	return nil
}

func (s Store) makeDir() error {
	if err := host.MakePrivate(s.dir); s.isUsers() && errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; root must mount a tmpfs with mode=1777 on %q, or remove it", err, filepath.Dir(s.dir))
	} else if err != nil {
		return err
	}
	if s.IsShared() { // Other users must reach the public records, and list nothing else.
		return os.Chmod(s.dir, 0o711)
	}
	return nil
}

// Create makes a fence, whole or not at all. Each of prepare is called on the region before it appears under its
// name. A second call with the same limits leaves the region and its ledger as they are.
func (s Store) Create(owner allocation.Owner, policy region.Policy, prepare ...func(region.Region) error) (
	region.Region, error,
) {
	r := s.Region(owner.ID)
	if err := s.checkCount(); err != nil {
		return region.Region{}, err
	}
	err := s.create(r, owner, policy, prepare)
	if errors.Is(err, unix.ENOSPC) && s.makeRoom() {
		err = s.create(r, owner, policy, prepare)
	}
	if errors.Is(err, fs.ErrExist) {
		var found []region.Limit
		found, err = r.Limits()
		if err == nil && !slices.Equal(found, owner.Allocation.Limits) {
			const format = "container %q is already fenced with other limits; remove it first"
			return region.Region{}, fmt.Errorf(format, owner.ID)
		}
	}
	if err != nil {
		const fix = "the state directory must be writable by this user alone, and have room"
		return region.Region{}, fmt.Errorf("make a region: %w; %s", err, fix)
	}
	return r, nil
}

func (s Store) create(
	r region.Region, owner allocation.Owner, policy region.Policy, prepare []func(region.Region) error,
) error {
	if err := s.makeDir(); err != nil {
		return err
	}
	if err := host.MakePrivate(s.regionsDir()); err != nil {
		return err
	}
	dir, err := os.MkdirTemp(s.dir, scratchPrefix)
	if err != nil {
		return err
	}
	err = fill(region.Region{Dir: dir}, owner, policy, prepare)
	if err == nil {
		err = os.Rename(dir, r.Dir)
	}
	if err != nil {
		_ = os.RemoveAll(dir) // The first error is the one to report.
		return err
	}
	if err := errors.Join(r.Publish(), s.Publish(Fence{Region: r, Owner: owner})); err != nil {
		return errors.Join(err, s.Remove(r))
	}
	return nil
}

// fill writes the files of a region that is not under its name yet.
func fill(r region.Region, owner allocation.Owner, policy region.Policy, prepare []func(region.Region) error) error {
	if err := errors.Join(writeOwner(r, owner), r.Write(owner.Allocation.Limits, policy)); err != nil {
		return err
	}
	for _, step := range prepare {
		if err := step(r); err != nil {
			return err
		}
	}
	return nil
}

// saveOwner stores a changed owner, and what other users are shown of it.
func (l *Locked) saveOwner() error {
	if err := writeOwner(l.Region, l.Owner); err != nil {
		return err
	}
	return storeOf(l.Region).Publish(l.Fence)
}

func writeOwner(r region.Region, owner allocation.Owner) error {
	if err := atomicfile.WriteJSON(r.Path(ownerFile), owner); err != nil {
		return err
	}
	return r.WriteOrigins(owner.Origins)
}

// Locked is a fence that no other process changes or releases until Unlock.
type Locked struct {
	Fence
	lock *os.File
}

// Lock locks a fence, in whichever state directory it is, and reads it. It gives up after a while, or when ctx
// ends. The error is fs.ErrNotExist if there is no such fence.
func Lock(ctx context.Context, r region.Region) (*Locked, error) {
	ctx, cancel := context.WithTimeout(ctx, fenceLockTimeout)
	defer cancel()
	lock, err := waitForLock(ctx, r.Path(lockFile), os.O_RDONLY|os.O_CREATE)
	if err != nil {
		return nil, err
	}
	fence, err := Load(r)
	if err != nil {
		_ = lock.Close()
		return nil, err
	}
	return &Locked{fence, lock}, nil
}

// Unlock ends the lock.
func (l *Locked) Unlock() { _ = l.lock.Close() }

// Save stores the fence's owner and its limits, which running processes see at once. The owner comes first, since
// only that write needs room and so may fail.
func (l *Locked) Save() error {
	if err := l.saveOwner(); err != nil {
		return err
	}
	return l.Region.SetLimits(l.Limits())
}

// Rewrite is Save for limits on other GPUs. No process may have used the region yet. Its files stay the same ones,
// so a container that has them mounted sees the change.
func (l *Locked) Rewrite(policy region.Policy) error {
	if err := l.saveOwner(); err != nil {
		return err
	}
	l.Region.Withdraw()
	if err := os.RemoveAll(l.Region.Path(region.NeighboursDir)); err != nil {
		return err
	}
	if err := l.Region.Write(l.Limits(), policy); err != nil {
		return err
	}
	return l.Region.Publish()
}
