package status

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpufence/gpufence/internal/cgroup"
	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
	"github.com/gpufence/gpufence/internal/size"
)

// GPUs is the driver, as gpu.Node gives it.
type GPUs interface {
	Memories
	Utilization(context.Context, gpu.UUID) (uint32, error)
}

// Reader takes snapshots, and changes nothing. It is safe for concurrent use.
type Reader struct {
	store    region.Store
	notes    Notes
	cgroups  cgroup.Tree
	gpus     GPUs
	patience time.Duration

	mu   sync.Mutex
	past history
}

// NewReader returns a reader that goes on without a GPU whose answer takes longer than patience.
func NewReader(settings config.Config, gpus GPUs, patience time.Duration) (*Reader, error) {
	store, err := region.NewStore(settings.StateDir)
	return &Reader{store: store, notes: Notes{settings.StateDir}, cgroups: cgroup.Open(settings.CgroupRoot), gpus: gpus, patience: patience}, err
}

// ReadSettled is Read for a caller that reads once. Where a rate or a suspicion needs a second
// reading, it waits a second for that.
func (r *Reader) ReadSettled(ctx context.Context) (Snapshot, error) {
	snapshot, err := r.Read(ctx)
	if err != nil || !snapshot.unsure {
		return snapshot, err
	}
	select {
	case <-ctx.Done():
		return Snapshot{}, ctx.Err()
	case <-time.After(window):
		return r.Read(ctx)
	}
}

// Read returns the machine as it is now. Utilisation is since an earlier call.
func (r *Reader) Read(ctx context.Context) (Snapshot, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	regions, err := r.store.List()
	if err != nil {
		return Snapshot{}, denied(err)
	}
	p := &pass{Reader: r, now: history{}, reserved: map[gpu.UUID]region.Reservation{}}
	p.Cards, p.Containers = []Card{}, []Container{}
	asking, cancel := context.WithTimeout(ctx, r.patience)
	defer cancel()
	if p.readings, err = ReadCards(asking, r.gpus); err != nil {
		p.Problem = err.Error()
	}
	p.Time = time.Now()
	p.pending = r.notes.current(p.Time)
	for _, fence := range regions {
		p.addRegion(fence)
	}
	for _, note := range p.pending {
		if note.Unfenced {
			p.addUnfenced(note)
		}
	}
	slices.SortFunc(p.Containers, func(a, b Container) int { return byName(a.owner, b.owner) })
	p.addCards(ctx)
	r.past = p.now
	return p.Snapshot, nil
}

// pass is one reading in the making.
type pass struct {
	*Reader
	Snapshot
	now      history
	pending  map[string]Note // the sweep's, by ID
	reserved map[gpu.UUID]region.Reservation
}

func (p *pass) addRegion(fence region.Region) {
	limits, audited, unreadable := fence.LimitsAndAudit()
	owner, err := fence.Owner()
	if err != nil { // it has just been released
		return
	}
	for _, limit := range limits {
		p.reserved[limit.GPU] = p.reserved[limit.GPU].With(limit)
	}
	note := p.pending[owner.ID]
	if note.Unfenced { // the runtime gave up on us after we had made its region
		return
	}
	c := newContainer(owner, StateFenced)
	if audited {
		c.State = StateAudit
	}
	for _, limit := range limits {
		c.GPUs = append(c.GPUs, newUse(limit))
	}
	ledger, err := readLedger(fence, owner, limits)
	switch err = cmp.Or(unreadable, err); {
	case errors.Is(err, fs.ErrNotExist):
		return
	case err != nil:
		ledger = nil
		c.note(p.confirmed(&c, Found(BadLedger, gpu.UUID{}, "%v", err))...)
	default:
		p.addLedger(&c, *ledger)
	}
	if owner.Init != (region.Process{}) && c.Processes == 0 && !owner.Init.IsAlive() {
		c.State = StateEnded // and its cgroup may be another's
	} else {
		c.pids = p.pidsOf(owner, ledger)
	}
	if ledger != nil && ledger.Claims == 0 && len(c.pids) > 0 && LacksGlibc(c.pids[0]) {
		c.note(Finding{Kind: NoLoader, Text: NoLoaderText})
	}
	enforceable := fence.Tolerated(limits)
	p.addNVML(&c, enforceable, ledger)
	for i, limit := range limits {
		if held := c.GPUs[i].Held(); held > limit.Memory && enforceable[i].Memory > limit.Memory {
			c.note(Found(Shrunk, limit.GPU, "it holds %s from before its limit was forced down to %s, and is refused more until it fits", size.Format(held), size.Format(limit.Memory)))
		}
	}
	if note.Owner.Init == owner.Init {
		c.note(note.lasting()...)
	}
	p.Containers = append(p.Containers, c)
}

// readLedger reads the slots of a command, which has no cgroup to find its processes by.
func readLedger(fence region.Region, owner region.Owner, limits []region.Limit) (*region.Usage, error) {
	if owner.Adapter == region.CommandAdapter {
		usage, err := fence.UsageBySlot()
		return &usage, err
	}
	usage, err := fence.UsageOf(limits)
	return &usage, err
}

func (p *pass) addLedger(c *Container, usage region.Usage) {
	c.Processes = usage.Processes
	for i, used := range usage.GPUs {
		c.GPUs[i].Ledger = newLedger(used)
		p.follow(c, used, c.GPUs[i].Ledger)
	}
	c.note(LostCaps(usage)...)
}

func (p *pass) addUnfenced(note Note) {
	if at := slices.IndexFunc(p.Containers, func(c Container) bool { return isHooked(c.owner, note.Owner) }); at >= 0 {
		p.Containers[at].note(note.lasting()...)
		return
	}
	c := newContainer(note.Owner, StateUnfenced)
	if c.pids = p.pidsOf(note.Owner, nil); note.stale && len(c.pids) == 0 {
		return
	}
	for _, limit := range note.Asked {
		c.GPUs = append(c.GPUs, newUse(limit))
	}
	p.addNVML(&c, note.Asked, nil)
	c.note(note.lasting()...)
	p.Containers = append(p.Containers, c)
}

// isHooked reports whether a region is the one that a CDI device gave a container which the daemon missed.
func isHooked(owner, missed region.Owner) bool {
	return owner.Cgroup == missed.Cgroup && strings.HasPrefix(owner.ID, missed.ID+"-")
}

// pidsOf returns nil if the processes cannot be found.
func (p *pass) pidsOf(owner region.Owner, ledger *region.Usage) []int {
	if owner.Adapter == region.CommandAdapter && ledger != nil { // it shares our PID namespace
		pids := []int{}
		for _, slot := range ledger.Slots {
			pids = append(pids, slot.PID)
		}
		return pids
	}
	pids, err := p.cgroups.Procs(owner.Cgroup)
	if len(pids) == 0 && err == nil && p.cgroups.Find(owner.Cgroup) == nil {
		return []int{}
	}
	return pids
}

// addNVML also lists a GPU that the container uses without having been given it.
func (p *pass) addNVML(c *Container, limits []region.Limit, ledger *region.Usage) {
	for _, card := range p.readings {
		uuid := card.Device.UUID
		_, total := card.HeldBy(c.pids)
		i := slices.IndexFunc(c.GPUs, func(u Use) bool { return u.GPU == uuid })
		if i < 0 && total == 0 {
			continue
		} else if i < 0 {
			i, c.GPUs = len(c.GPUs), append(c.GPUs, Use{GPU: uuid})
			if limits != nil {
				c.GPUs[i].Limit = new(uint64(0))
			}
		}
		c.GPUs[i].Index = &card.Device.Index
		if card.Err == nil && c.pids != nil {
			c.GPUs[i].NVML = &total
			c.note(p.confirmed(c, Compare(uuid, total, limits, ledger)...)...)
		}
	}
}

func (p *pass) addCards(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, p.patience)
	defer cancel()
	listed := map[int]bool{}
	for _, c := range p.Containers {
		for _, pid := range c.pids {
			listed[pid] = true
		}
	}
	for _, reading := range p.readings {
		device, reserved := reading.Device, p.reserved[reading.Device.UUID]
		card := Card{
			Index: device.Index, UUID: device.UUID, Name: device.Name, Usable: device.Usable,
			Reserved: reserved.Memory, Unreserved: device.Usable - min(reserved.Memory, device.Usable),
			ReservedShare: float64(reserved.Milligpu) / request.WholeGPU, Containers: reserved.Tenants,
		}
		if reading.Err != nil {
			card.Problem = reading.Err.Error()
		} else {
			card.Memory = memoryOf(reading, listed)
			if percent, err := p.gpus.Utilization(ctx, device.UUID); err == nil { // not every GPU tells
				card.Utilization = new(float64(percent) / 100)
			}
		}
		p.Cards = append(p.Cards, card)
	}
}

func memoryOf(card Reading, listed map[int]bool) *Memory {
	used := card.Use.Total
	memory := &Memory{Used: used, Free: card.Device.Usable - min(used, card.Device.Usable), Unattributed: card.Unattributed()}
	for pid, bytes := range card.Use.ByPID {
		if !listed[pid] && pid > 0 && isAlive(pid) {
			memory.Outside += bytes
		}
	}
	return memory
}
