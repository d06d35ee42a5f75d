package warden

import (
	"context"
	"errors"
	"sync"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/size"
)

// The driver's own cgroup limits are the third line of defence, for drivers that have them.

// driverLimit is where one container stands with the driver on one GPU.
type driverLimit struct {
	bytes  uint64 // as last asked for
	failed bool
}

type limitChange struct {
	region.Limit
	container *tracked
	dir       string
	err       error
}

// limitChanges are by GPU.
type limitChanges map[gpu.UUID][]*limitChange

// setDriverLimits sees to containers that have just started. Sweeps retry, and follow changed limits.
func (w *Warden) setDriverLimits(ctx context.Context) {
	changes := limitChanges{}
	for _, t := range w.matching(func(t *tracked) bool { return t.isRunning() && t.limited == nil }) {
		t.limited = map[gpu.UUID]driverLimit{}
		limits, _ := w.enforceable(t) // the sweep reports a region that is unreadable
		w.planLimits(t, limits, changes)
	}
	w.applyLimits(ctx, changes)
}

// planLimits passes over a container with no fence: it has never been shown its budget.
func (w *Warden) planLimits(t *tracked, limits []region.Limit, changes limitChanges) {
	dir, ok := w.cgroups.UnifiedDir(t.Owner.Cgroup)
	if !ok || !t.Fenced {
		return
	}
	for _, limit := range limits {
		last, asked := t.limited[limit.GPU]
		if !asked {
			last.bytes = size.Unlimited
		}
		if last != (driverLimit{bytes: limit.Memory}) && !w.isAudited(t) {
			changes[limit.GPU] = append(changes[limit.GPU], &limitChange{Limit: limit, container: t, dir: dir})
		}
	}
}

func (w *Warden) applyLimits(ctx context.Context, changes limitChanges) {
	ctx, cancel := context.WithTimeout(ctx, nvmlPatience)
	defer cancel()
	var wg sync.WaitGroup
	for _, list := range changes {
		wg.Go(func() {
			for _, c := range list {
				c.err = w.gpus.LimitCgroup(ctx, c.GPU, c.dir, min(c.Memory, w.totalOf(ctx, c.GPU)))
			}
		})
	}
	wg.Wait()
	for _, list := range changes {
		for _, c := range list {
			c.record()
		}
	}
}

// totalOf gives the limit that lifts an earlier one: the whole card.
func (w *Warden) totalOf(ctx context.Context, uuid gpu.UUID) uint64 {
	devices, _ := w.gpus.Devices(ctx) // LimitCgroup fails in the same way
	for _, device := range devices {
		if device.UUID == uuid && device.Total > 0 {
			return device.Total
		}
	}
	return size.Unlimited
}

// record logs only the first of a run of failures, and its end.
func (c *limitChange) record() {
	t, failed := c.container, c.err != nil && !errors.Is(c.err, errors.ErrUnsupported)
	log := t.log.WithField("gpu", c.GPU.String())
	if before := t.limited[c.GPU].failed; failed && !before {
		log.WithError(c.err).WithField("cgroup", c.dir).Warn("the driver's own limit is not set; the library's still holds, and each sweep tries again")
	} else if before && c.err == nil {
		log.Info("the driver's own limit is set")
	}
	if t.limited == nil {
		t.limited = map[gpu.UUID]driverLimit{}
	}
	t.limited[c.GPU] = driverLimit{c.Memory, failed}
}
