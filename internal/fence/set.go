package fence

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/placement"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
	"github.com/gpufence/gpufence/internal/size"
)

// Change is what Set did on one GPU.
type Change struct {
	Device   gpu.Device
	From, To region.Limit
	Held     uint64 // bytes, just after the change
}

// Set changes the halves of a workload's limits that req has a source for, on all of its GPUs or on
// none. force allows a limit below what it holds, or above kubelet's grant; it makes no room on a card.
func (f *Fencer) Set(ctx context.Context, r region.Region, req request.Request, force bool) ([]Change, error) {
	limits, err := r.Limits()
	if err != nil {
		return nil, err
	}
	devices, err := f.gpus(ctx, placement.AccessTo(limits))
	if err != nil {
		return nil, err
	}
	found := f.survey(ctx, devices, r)
	lock, err := f.Store.Lock(ctx)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	owner, err := r.Owner()
	if err != nil {
		return nil, err
	}
	if req.MemorySource.Key != "" && req.Memory.IsNone() && owner.Origins.Devices.Key != "" {
		return nil, errors.New("its limit is its reservation on the GPU that it was given, so it must have one; write 100% for all of the card")
	}
	changes, err := planChanges(r, req, devices)
	if err != nil {
		return nil, err
	}
	cards, err := f.cards(found, r)
	if err != nil {
		return nil, err
	}
	noteHeld(r, changes, found)
	for i, change := range changes {
		if !force {
			err = change.checkForce(owner.Origins.Grant)
		}
		if err == nil {
			err = f.checkRoom(change, cards[i])
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", change.Device, err)
		}
	}

	if req.MemorySource.Key != "" {
		owner.Origins.Memory = req.MemorySource
	}
	if req.ComputeSource.Key != "" {
		owner.Origins.Compute = req.ComputeSource
	}
	if err := applyChanges(r, changes, found); err != nil {
		return nil, err
	}
	return changes, r.SetOwner(owner)
}

// Resume returns the request of a container that is starting again, with what Set changed in its last run.
func (f *Fencer) Resume(id string, req request.Request) request.Request {
	exits, _ := f.Store.ExitsOf(id) // with no record, it gets what it was created with
	if len(exits) == 0 {
		return req
	}
	last, byIndex := exits[0].Owner.Origins, maps.Clone(req.ByIndex)
	if set, err := (request.Sources{Memory: last.Memory}).Request(); err == nil && last.Memory.Key == region.SetMemory {
		req.Memory, req.MemorySource = set.Memory, last.Memory
		for i, amounts := range byIndex {
			byIndex[i] = request.Amounts{Memory: set.Memory, Compute: amounts.Compute}
		}
	}
	if set, err := (request.Sources{Compute: last.Compute}).Request(); err == nil && last.Compute.Key == region.SetCompute {
		req.Compute, req.ComputeSource = set.Compute, last.Compute
		for i, amounts := range byIndex {
			byIndex[i] = request.Amounts{Memory: amounts.Memory, Compute: set.Compute}
		}
	}
	if req.ByIndex = byIndex; req.IsEmpty() { // it keeps a fence, so that it can be limited again
		req.Memory.Bytes = size.Unlimited
	}
	return req
}

// planChanges returns one for each device.
func planChanges(r region.Region, req request.Request, devices []gpu.Device) ([]Change, error) {
	limits, err := r.Limits()
	if err != nil {
		return nil, err
	}
	asked, err := placement.Limits(req, devices)
	if err != nil {
		return nil, err
	}
	changes := make([]Change, len(devices))
	for i, to := range asked {
		at := slices.IndexFunc(limits, func(l region.Limit) bool { return l.GPU == to.GPU })
		if at < 0 {
			return nil, errors.New("the container was created again meanwhile; try again")
		}
		from := limits[at]
		if req.MemorySource.Key == "" {
			to.Memory = from.Memory
		}
		if req.ComputeSource.Key == "" {
			to.Compute = from.Compute
		}
		changes[i] = Change{Device: devices[i], From: from, To: to}
	}
	return changes, nil
}

// noteHeld asks the ledger, which is current, and NVML, which also sees what the library missed.
func noteHeld(r region.Region, changes []Change, found survey) {
	usage, _ := r.Usage() // if the container has spoiled its ledger, NVML's word stands
	for i := range changes {
		changes[i].Held = found.own[changes[i].Device.UUID]
		for _, used := range usage.GPUs {
			if used.GPU == changes[i].Device.UUID {
				changes[i].Held = max(changes[i].Held, used.Used)
			}
		}
	}
}

func (c Change) checkForce(grant request.Source) error {
	if c.To.Memory < c.From.Memory && c.To.Memory < c.Held {
		return fmt.Errorf("it holds %s, more than %s; add --force to let it keep that and allocate no more", size.Format(c.Held), size.Format(c.To.Memory))
	}
	if grant.Key == "" {
		return nil
	}
	req, err := request.Sources{Milligpu: grant}.Request()
	if err != nil {
		return err
	}
	req.WholeGPUs = 0
	ceiling, err := placement.Limits(req, []gpu.Device{c.Device})
	if err != nil {
		return err
	}
	if most := ceiling[0]; c.To.Memory > max(c.From.Memory, most.Memory) || timeOf(c.To) > max(timeOf(c.From), timeOf(most)) {
		return fmt.Errorf("kubelet granted it %s and %s, and may have sold the rest; change the pod's resources, or add --force",
			size.Format(most.Memory), request.FormatCompute(most.Compute))
	}
	return nil
}

// timeOf returns the thousandths of a GPU's time that a limit allows.
func timeOf(limit region.Limit) uint64 {
	if limit.Compute == 0 {
		return request.WholeGPU
	}
	return limit.Compute
}

// checkRoom asks placement only about a reservation that grows, so an overbooked card can always be relieved.
func (f *Fencer) checkRoom(c Change, card placement.Card) error {
	var demand placement.Demand
	if c.To.Memory == size.Unlimited && c.From.Memory != size.Unlimited {
		demand.Memory.Share = size.Whole
	} else if c.To.Reserves() > c.From.Reserves() {
		demand.Memory.Bytes = c.To.Memory
	}
	if c.To.Compute > c.From.Compute {
		demand.Milligpu = c.To.Compute
	}
	if demand.Memory.IsNone() && demand.Milligpu == 0 {
		return nil
	}
	card.Mode = gpu.Shared // the container is on it already
	if err := f.PlacementPolicy().Check(&card, demand); err != nil {
		return fmt.Errorf("%w; ask for less, or shrink another container first", err)
	}
	return nil
}

// applyChanges has the old limits tolerated first, since the container may allocate up to them until
// the new ones are stored.
func applyChanges(r region.Region, changes []Change, found survey) error {
	var from, to, over []region.Limit
	for _, change := range changes {
		from, to = append(from, change.From), append(to, change.To)
	}
	from = r.Tolerated(from)
	if err := r.Tolerate(from); err != nil {
		return err
	}
	if err := r.SetLimits(to); err != nil {
		return err
	}
	noteHeld(r, changes, found)
	for i, change := range changes {
		if change.Held > change.To.Memory || found.cards[i].Problem != nil {
			over = append(over, from[i])
		}
	}
	return r.Tolerate(over)
}
