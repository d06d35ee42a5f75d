package warden

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/size"
)

const (
	nvmlPatience = 5 * time.Second
	tolerance    = 2 * size.MiB
	// The driver keeps about 9 MiB for each context, and some for itself, that NVML gives to nobody.
	overheadPerProcess = 32 * size.MiB
	overheadPerGPU     = 128 * size.MiB
)

// card is one GPU's figures in one sweep.
type card struct {
	uuid gpu.UUID
	gpu.Use
	err error
}

// Sweep compares NVML with each container's limits and ledger, once, and brings the driver's own
// limits up to date. Calls must not overlap.
func (w *Warden) Sweep(ctx context.Context) {
	start := time.Now()
	asking, cancel := context.WithTimeout(ctx, nvmlPatience)
	defer cancel()
	containers := w.matching(func(*tracked) bool { return true })
	var cards []card
	var found findings
	if len(containers) > 0 { // a node where nobody asks may have no driver at all
		cards = w.readCards(asking, &found)
	}
	inNVML := time.Since(start)
	changes := limitChanges{}
	for _, t := range containers {
		w.mu.Lock()
		running := t.isRunning()
		w.mu.Unlock()
		limits := w.limitsOf(asking, t)
		w.inspect(t, running, limits, cards, &found)
		if running {
			w.planLimits(t, limits, changes)
		}
	}
	for _, c := range cards {
		if bytes := unaccounted(c.Use); bytes > 0 {
			found.add(nil, c.uuid, noOwner, "%s belongs to no living process that NVML lists here: a forked child or an exported handle keeps it, or gpufence-nri is not in the host's PID namespace", size.Format(bytes))
		}
	}
	w.report(found)
	own := time.Since(start) - inNVML
	w.applyLimits(ctx, changes)
	w.log.WithFields(logrus.Fields{"containers": len(containers), "nvml": time.Since(start) - own, "own": own}).Debug("swept")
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
		cards = append(cards, card{uuid: device.UUID})
	}
	var wg sync.WaitGroup
	for i := range cards {
		wg.Go(func() { cards[i].Use, cards[i].err = w.gpus.Use(ctx, cards[i].uuid) })
	}
	wg.Wait()
	for _, c := range cards {
		if c.err != nil {
			found.add(nil, c.uuid, noAnswer, "%v", c.err)
		}
	}
	return slices.DeleteFunc(cards, func(c card) bool { return c.err != nil })
}

// isAlive is false for a zombie, which signal 0 still reaches.
func isAlive(pid int) bool {
	pidfd, err := unix.PidfdOpen(pid, 0)
	if err != nil { // it is gone, or this is Linux before 5.3
		return !errors.Is(unix.Kill(pid, 0), unix.ESRCH)
	}
	defer unix.Close(pidfd)
	exited, _ := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0) // if in doubt, it lives
	return exited < 1
}

func unaccounted(use gpu.Use) uint64 {
	var owned, overhead uint64 = 0, overheadPerGPU
	for pid, bytes := range use.ByPID {
		if pid > 0 && isAlive(pid) {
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

func (w *Warden) inspect(t *tracked, running bool, limits []region.Limit, cards []card, found *findings) {
	var ledger *region.Usage
	if t.Fenced {
		ledger = w.readLedger(t, limits, found)
	} else {
		found.add(t, gpu.UUID{}, unfenced, "it asked for a fence and was created without one; create it again")
	}
	pids, err := w.cgroups.Procs(t.Owner.Cgroup)
	if err != nil {
		found.add(t, gpu.UUID{}, noCgroup, "%v", err)
	} else if running && len(pids) == 0 {
		if err := w.cgroups.Find(t.Owner.Cgroup); err != nil {
			found.add(t, gpu.UUID{}, noCgroup, "it runs, and the sweep cannot see it: %v; set cgroupRoot to the host's cgroups, and run gpufence-nri in the host's cgroup namespace", err)
		}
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
