package fence

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/placement"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
)

// createTime is how long a runtime may take from admitting a container to making its first process.
const createTime = 10 * time.Minute

// Lower holds a container that has a fence already to another request as well. It raises nothing.
func (f *Fencer) Lower(ctx context.Context, r region.Region, req request.Request) error {
	if err := f.lower(ctx, r, req); err != nil {
		return req.Source.Wrap(err)
	}
	return nil
}

func (f *Fencer) lower(ctx context.Context, r region.Region, req request.Request) error {
	limits, err := r.Limits()
	if err != nil {
		return err
	}
	devices, err := f.gpus(ctx, placement.AccessTo(limits))
	if err != nil {
		return err
	}
	lock, err := r.Store().Lock(ctx)
	if err != nil {
		return err
	}
	defer lock.Close()
	owner, err := r.Owner()
	if err == nil {
		limits, err = r.Limits() // as they are under the lock
	}
	if err == nil {
		err = lowerTo(req, devices, limits, &owner.Origins)
	}
	if err == nil {
		err = r.SetLimits(limits)
	}
	if err != nil {
		return err
	}
	return r.SetOwner(owner)
}

// lowerTo lowers limits in place, and notes that in their origins. It leaves what `gpufence set` wrote.
func lowerTo(req request.Request, devices []gpu.Device, limits []region.Limit, origins *region.Origins) error {
	asked, err := placement.Limits(req, devices)
	if err != nil {
		return err
	}
	for _, other := range asked {
		i := slices.IndexFunc(limits, func(l region.Limit) bool { return l.GPU == other.GPU })
		if i < 0 {
			continue
		}
		lowest := limits[i].Lowest(other)
		if lowest.Memory != limits[i].Memory && origins.Memory.Key != region.SetMemory {
			limits[i].Memory, origins.Memory = lowest.Memory, req.MemorySource
		}
		if lowest.Compute != limits[i].Compute && origins.Compute.Key != region.SetCompute {
			limits[i].Compute, origins.Compute = lowest.Compute, req.ComputeSource
		}
	}
	if req.Granted {
		origins.Grant = lowerGrant(origins.Grant, req)
	}
	return nil
}

// lowerGrant keeps the smaller, since a pod can name a CDI device of its own beside kubelet's.
func lowerGrant(known request.Source, req request.Request) request.Source {
	if before, err := (request.Sources{Milligpu: known}).Request(); err == nil && known.Key != "" && before.Compute <= req.Compute {
		return known
	}
	return req.Source
}

// ReleaseFor is Release for an adapter whose calls are separate processes, which can overlap. It
// leaves another adapter's region alone.
func (f *Fencer) ReleaseFor(adapter, id string) error {
	return f.releaseIf(f.Store.Region(id), func(_ region.Region, owner region.Owner) bool { return owner.Adapter == adapter })
}

// Collect releases the containers of some adapters that ended, or never began, without being released.
func (f *Fencer) Collect(adapters ...string) error {
	regions, err := f.Store.List()
	for _, r := range regions {
		err = errors.Join(err, f.releaseIf(r, func(r region.Region, owner region.Owner) bool {
			return slices.Contains(adapters, owner.Adapter) && isOrphan(r, owner)
		}))
	}
	return errors.Join(err, f.Store.RemoveScratch())
}

func isOrphan(r region.Region, owner region.Owner) bool {
	if owner.Init == (region.Process{}) {
		if info, err := os.Stat(r.Dir); err != nil || time.Since(info.ModTime()) < createTime {
			return false
		}
	} else if owner.Init.IsAlive() {
		return false
	}
	// Where a container shares a PID namespace, its other processes outlive the first.
	usage, _ := r.Usage() // an unreadable ledger keeps nothing
	return usage.Processes == 0
}

// releaseIf decides again under a lock, since a restart puts a new region in the old one's place.
func (f *Fencer) releaseIf(r region.Region, test func(region.Region, region.Owner) bool) error {
	holds := func() bool {
		owner, err := r.Owner()
		return err == nil && test(r, owner)
	}
	if !holds() {
		return nil
	}
	lock, err := region.LockDir(r.Dir, unix.LOCK_EX)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer lock.Close()
	locked, err := lock.Stat()
	if err != nil {
		return err
	}
	if now, err := os.Stat(r.Dir); err != nil || !os.SameFile(locked, now) || !holds() {
		return nil
	}
	_, err = f.Store.Retire(r)
	return err
}
