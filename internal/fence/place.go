package fence

import (
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/placement"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
)

// placed is a region and the GPUs that it is for.
type placed struct {
	region  region.Region
	limits  []region.Limit
	devices []gpu.Device
}

// PlacementPolicy returns the operator's settings as placement takes them.
func (f *Fencer) PlacementPolicy() placement.Policy {
	return placement.Policy{Spread: f.config.Placement == config.Spread, Overcommit: f.config.MemoryOvercommit}
}

// place chooses among devices for a workload on some CPUs, and makes its region, which is its reservation.
func (f *Fencer) place(ctx context.Context, owner region.Owner, req request.Request, devices []gpu.Device, cpus string) (p placed, err error) {
	if !req.Devices.Auto {
		if devices, err = placement.Named(req.Devices.Names).Select(devices); err != nil {
			return p, err
		}
	}
	demand, err := placement.DemandOf(req)
	if err != nil {
		return p, err
	}
	demand.Nodes = placement.NodesOf(os.DirFS("/sys"), cpus)
	own := f.Store.Region(owner.ID)
	found := f.survey(ctx, devices, own) // NVML can be slow, so not under the lock

	lock, err := f.Store.Lock(ctx)
	if err != nil {
		return p, err
	}
	defer lock.Close()
	if limits, err := own.Limits(); err == nil { // the call is a repeat
		devices, err = placement.AccessTo(limits).Select(devices)
		return placed{own, limits, devices}, err
	}
	cards, err := f.cards(found, own)
	if err != nil {
		return p, err
	}
	if req.Devices.Auto {
		devices, err = f.choose(owner, cards, demand)
	} else {
		err = f.checkAll(cards, demand)
	}
	if err != nil {
		return p, err
	}
	p.devices = devices
	if p.limits, err = placement.Limits(req, devices); err == nil {
		p.region, err = f.Store.Create(owner, p.limits, f.config.Policy())
	}
	return p, err
}

// cards adds the reservations, but for one region's, to what a survey found. It needs the store's lock.
func (f *Fencer) cards(found survey, except region.Region) ([]placement.Card, error) {
	reserved, err := f.Store.Reservations(except)
	if err != nil {
		return nil, fmt.Errorf("sum the reservations: %w; end that container, or remove its region", err)
	}
	cards := slices.Clone(found.cards)
	for i := range cards {
		cards[i].Reserved = reserved[cards[i].UUID]
	}
	return cards, nil
}

// choose returns GPUs in NVML's order, as every region has them.
func (f *Fencer) choose(owner region.Owner, cards []placement.Card, demand placement.Demand) ([]gpu.Device, error) {
	devices, err := f.PlacementPolicy().Choose(cards, demand)
	if err != nil {
		return nil, err
	}
	for i := range cards {
		if why := cards[i].Locked(); why != nil {
			f.Warn(owner, fmt.Errorf("%s: %w", cards[i].Device, why))
		}
	}
	slices.SortFunc(devices, func(a, b gpu.Device) int { return a.Index - b.Index })
	return devices, nil
}

func (f *Fencer) checkAll(cards []placement.Card, demand placement.Demand) error {
	for i := range cards {
		if err := cards[i].Locked(); err != nil {
			return fmt.Errorf("%s: %w", cards[i].Device, err)
		}
		if err := f.PlacementPolicy().Check(&cards[i], demand); err != nil {
			return fmt.Errorf("%s: %w; ask for less, or write auto to try the other GPUs", cards[i].Device, err)
		}
	}
	return nil
}
