package warden

import (
	"context"
	"slices"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/size"
	"github.com/gpufence/gpufence/internal/status"
)

const nvmlPatience = 5 * time.Second

// Sweep compares NVML with each container's limits and ledger, once, and brings the driver's own
// limits up to date. Calls must not overlap.
func (w *Warden) Sweep(ctx context.Context) {
	start := time.Now()
	asking, cancel := context.WithTimeout(ctx, nvmlPatience)
	defer cancel()
	containers := w.matching(func(*tracked) bool { return true })
	containers = append(containers, w.findGuests(containers)...)
	var cards []status.Reading
	var found findings
	asked := time.Now()
	if len(containers) > 0 { // a node where nobody asks may have no driver at all
		cards = w.readCards(asking, &found)
	}
	inNVML := time.Since(asked)
	changes := limitChanges{}
	for _, t := range containers {
		w.mu.Lock()
		running := t.isRunning()
		w.mu.Unlock()
		t.limits = w.limitsOf(asking, t)
		w.inspect(t, running, cards, &found)
		if running {
			w.planLimits(t, t.limits, changes)
		}
	}
	for _, c := range cards {
		if bytes := c.Unattributed(); bytes > 0 {
			found.add(nil, c.Device.UUID, status.NoOwner, "%s belongs to no living process that NVML lists here: a forked child or an exported handle keeps it, or gpufence-nri is not in the host's PID namespace", size.Format(bytes))
		}
	}
	w.leaveNotes(w.report(found))
	own := time.Since(start) - inNVML
	w.applyLimits(ctx, changes)
	w.count(Stats{Sweeps: 1, Took: time.Since(start)})
	w.log.WithFields(logrus.Fields{"containers": len(containers), "nvml": time.Since(start) - own, "own": own}).Debug("swept")
}

// readCards leaves out a GPU that does not answer, and goes on with the others.
func (w *Warden) readCards(ctx context.Context, found *findings) []status.Reading {
	cards, err := status.ReadCards(ctx, w.gpus)
	if err != nil {
		found.add(nil, gpu.UUID{}, status.NoAnswer, "%v", err)
	}
	return slices.DeleteFunc(cards, func(c status.Reading) bool {
		if c.Err != nil {
			found.add(nil, c.Device.UUID, status.NoAnswer, "%v", c.Err)
		}
		return c.Err != nil
	})
}

// limitsOf prefers the region's limits. A container with none is held to what it asked for.
func (w *Warden) limitsOf(ctx context.Context, t *tracked) []region.Limit {
	limits, err := w.enforceable(t)
	if err != nil && t.WantsFence() {
		limits, _ = w.fencer.Limits(ctx, t.Container.Container) // a request that is no good has no limit
	}
	return limits
}

// enforceable returns the region's limits, but for one that was forced below what the container held.
func (w *Warden) enforceable(t *tracked) ([]region.Limit, error) {
	limits, err := w.region(t).Limits()
	if err != nil {
		return nil, err
	}
	return w.region(t).Tolerated(limits), nil
}

func (w *Warden) inspect(t *tracked, running bool, cards []status.Reading, found *findings) {
	var ledger *region.Usage
	if t.Fenced {
		ledger = w.readLedger(t, found)
	} else {
		found.add(t, gpu.UUID{}, status.Unfenced, "it asked for a fence and was created without one; create it again")
	}
	pids, err := w.cgroups.Procs(t.Owner.Cgroup)
	if err != nil {
		found.add(t, gpu.UUID{}, status.NoCgroup, "%v", err)
	} else if running && len(pids) == 0 {
		if err := w.cgroups.Find(t.Owner.Cgroup); err != nil {
			found.add(t, gpu.UUID{}, status.NoCgroup, "it runs, and the sweep cannot see it: %v; set cgroupRoot to the host's cgroups, and run gpufence-nri in the host's cgroup namespace", err)
		}
	}
	for _, c := range cards {
		held, total := c.HeldBy(pids)
		for _, f := range status.Compare(c.Device.UUID, total, t.limits, ledger) {
			var act func()
			if f.Kind == status.OverLimit {
				act = func() { w.enforce(t, f.GPU, held, total) }
			}
			*found = append(*found, finding{f, t, act})
		}
	}
}

func (w *Warden) readLedger(t *tracked, found *findings) *region.Usage {
	r := w.region(t)
	if r.IsGrown() {
		found.add(t, gpu.UUID{}, status.GrownLedger, "it has grown its ledger, which is being cut back")
		if t.cutting.CompareAndSwap(false, true) {
			go func() {
				_ = r.CutBack() // the next sweep tries again
				t.cutting.Store(false)
			}()
		}
	}
	usage, err := r.UsageOf(t.limits)
	if err != nil {
		found.add(t, gpu.UUID{}, status.BadLedger, "%v", err)
		return nil
	}
	for _, f := range status.LostCaps(usage) {
		*found = append(*found, finding{Finding: f, container: t})
	}
	return &usage
}
