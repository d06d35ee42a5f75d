package warden

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/size"
)

const (
	tolerance = 2 * size.MiB
	// The driver keeps about 9 MiB for each context, and some for itself, that NVML gives to nobody.
	overheadPerProcess = 32 * size.MiB
	overheadPerGPU     = 128 * size.MiB
)

// card is one GPU's figures in one sweep.
type card struct {
	uuid gpu.UUID
	gpu.Use
}

// Sweep compares NVML with each container's limits and ledger, once. Calls must not overlap.
func (w *Warden) Sweep(ctx context.Context) {
	start := time.Now()
	containers := w.matching(func(*tracked) bool { return true })
	var cards []card
	var found findings
	if len(containers) > 0 { // a node where nobody asks may have no driver at all
		cards = w.readCards(ctx, &found)
	}
	inNVML := time.Since(start)
	for _, t := range containers {
		w.inspect(ctx, t, cards, &found)
	}
	for _, c := range cards {
		if bytes := unaccounted(c.Use); bytes > 0 {
			found.add(nil, c.uuid, noOwner, "%s belongs to no living process that NVML lists here: a forked child or an exported handle keeps it, or gpufence-nri is not in the host's PID namespace", size.Format(bytes))
		}
	}
	w.report(found)
	w.log.WithFields(logrus.Fields{"containers": len(containers), "nvml": inNVML, "own": time.Since(start) - inNVML}).Debug("swept")
}

// readCards leaves out a GPU that does not answer, and goes on with the others.
func (w *Warden) readCards(ctx context.Context, found *findings) (cards []card) {
	devices, err := w.gpus.Devices(ctx)
	if err != nil {
		found.add(nil, gpu.UUID{}, noAnswer, "%v", err)
	}
	for _, device := range devices {
		if device.Total == 0 { // it is lost, or of a kind that is never fenced
			if device.Minor < 0 {
				found.add(nil, device.UUID, noAnswer, "%s: %v", device, device.Problem)
			}
			continue
		}
		use, err := w.gpus.Use(ctx, device.UUID)
		if err != nil {
			found.add(nil, device.UUID, noAnswer, "%v", err)
			continue
		}
		cards = append(cards, card{device.UUID, use})
	}
	return cards
}

func unaccounted(use gpu.Use) uint64 {
	var owned, overhead uint64 = 0, overheadPerGPU
	for pid, bytes := range use.ByPID {
		if pid > 0 && !errors.Is(unix.Kill(pid, 0), unix.ESRCH) { // signal 0 only asks
			owned, overhead = owned+bytes, overhead+overheadPerProcess
		}
	}
	if use.Total <= owned+overhead {
		return 0
	}
	return use.Total - owned
}

// limitsOf prefers the region's limits. A container with none is held to what it asked for.
func (w *Warden) limitsOf(ctx context.Context, t *tracked) []region.Limit {
	limits, err := w.region(t).Limits()
	if err != nil && t.WantsFence() {
		limits, _ = w.fencer.Limits(ctx, t.Container.Container) // a request that is no good has no limit
	}
	return limits
}

func (w *Warden) inspect(ctx context.Context, t *tracked, cards []card, found *findings) {
	limits := w.limitsOf(ctx, t)
	var ledger *region.Usage
	if t.Fenced {
		ledger = w.readLedger(t, limits, found)
	} else {
		found.add(t, gpu.UUID{}, unfenced, "it asked for a fence and was created without one; create it again")
	}
	pids, err := w.cgroups.Procs(t.Owner.Cgroup)
	if err != nil {
		found.add(t, gpu.UUID{}, noCgroup, "%v", err)
	}
	for _, c := range cards {
		held := map[int]uint64{}
		var total uint64
		for _, pid := range pids {
			if bytes := c.ByPID[pid]; bytes > 0 && held[pid] == 0 { // cgroup v1 can list a PID twice
				held[pid], total = bytes, total+bytes
			}
		}
		if limit := limitOn(limits, c.uuid); limits != nil && total > limit+tolerance {
			found.add(t, c.uuid, overLimit, "NVML shows %s, over its limit of %s", size.Format(total), size.Format(limit))
			(*found)[len(*found)-1].act = func() { w.enforce(t, held, total-limit) }
		}
		if ledger == nil {
			continue
		}
		if charged := chargedOn(ledger, c.uuid); total > 0 && ledger.Processes == 0 {
			found.add(t, c.uuid, noSlot, "it holds %s, and none of its processes runs the library", size.Format(total))
		} else if total > charged && total-charged > tolerance {
			found.add(t, c.uuid, uncharged, "NVML shows %s and its ledger %s", size.Format(total), size.Format(charged))
		}
	}
}

func (w *Warden) readLedger(t *tracked, limits []region.Limit, found *findings) *region.Usage {
	r := w.region(t)
	if r.IsGrown() {
		found.add(t, gpu.UUID{}, grownLedger, "it has grown its ledger, which is being cut back")
		if t.cutting.CompareAndSwap(false, true) {
			go func() {
				_ = r.CutBack() // the next sweep tries again
				t.cutting.Store(false)
			}()
		}
	}
	usage, err := r.UsageOf(limits)
	if err != nil {
		found.add(t, gpu.UUID{}, badLedger, "%v", err)
		return nil
	}
	return &usage
}

// limitOn is zero for a GPU that the container was not given.
func limitOn(limits []region.Limit, uuid gpu.UUID) uint64 {
	for _, limit := range limits {
		if limit.GPU == uuid {
			return limit.Memory
		}
	}
	return 0
}

// chargedOn leaves out managed memory, as NVML's figure for a process does.
func chargedOn(ledger *region.Usage, uuid gpu.UUID) uint64 {
	for _, used := range ledger.GPUs {
		if used.GPU == uuid {
			return used.Used - min(used.Managed, used.Used)
		}
	}
	return 0
}

// setDriverLimits is the third line of defence, for drivers that have it.
func (w *Warden) setDriverLimits(ctx context.Context) {
	for _, t := range w.matching(func(t *tracked) bool { return t.Running && !t.limited && t.stoppedAt.IsZero() }) {
		t.limited = true
		dir, ok := w.cgroups.UnifiedDir(t.Owner.Cgroup)
		if !ok || w.isAudited(t) {
			continue
		}
		for _, limit := range w.limitsOf(ctx, t) {
			if err := w.gpus.LimitCgroup(ctx, limit.GPU, dir, limit.Memory); err != nil && !errors.Is(err, errors.ErrUnsupported) {
				t.log.WithError(fmt.Errorf("%s: %w", dir, err)).Warn("the driver's own limit is not set; the library's still holds")
			}
		}
	}
}

// isAudited is also true of a container that was created in an audit which has since ended. It has
// never been shown its budget, so nothing may hold it to that.
func (w *Warden) isAudited(t *tracked) bool {
	return w.config.Mode == config.Audit || w.region(t).IsAudited()
}
