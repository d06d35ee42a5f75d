package placement

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
	"github.com/gpufence/gpufence/internal/size"
)

// Card is a GPU and what is on it.
type Card struct {
	gpu.Device
	Reserved region.Reservation
	Outside  uint64 // bytes in use that no reservation covers
	Busy     bool   // it has a process, anyone's
}

// Cards pairs GPUs with their reservations.
func Cards(devices []gpu.Device, reserved map[gpu.UUID]region.Reservation) []Card {
	cards := make([]Card, len(devices))
	for i, device := range devices {
		cards[i] = Card{Device: device, Reserved: reserved[device.UUID]}
	}
	return cards
}

// Demand is what a workload needs on each of its GPUs.
type Demand struct {
	Memory   size.Size // none reserves none
	Milligpu uint64    // of the GPU's time
	Count    int       // of distinct GPUs; 0 is 1
	Nodes    []int     // the NUMA nodes of its CPUs, if it is held to some
}

// Policy is the operator's part in a decision. The zero Policy packs, and overcommits nothing.
type Policy struct {
	Spread     bool
	Overcommit float64 // limits may add up to this many times a card's memory
}

// Free returns the bytes and milligpu that can still be reserved on a card.
func (p Policy) Free(card *Card) (memory, milligpu uint64) {
	room := uint64(float64(card.Usable) * max(1, p.Overcommit))
	return less(less(room, card.Reserved.Memory), card.Outside), less(request.WholeGPU, card.Reserved.Milligpu)
}

func less(have, taken uint64) uint64 { return have - min(have, taken) }

var (
	errProhibited = errors.New("its compute mode is Prohibited; change that with nvidia-smi -c DEFAULT, or use another GPU")
	errExclusive  = errors.New("it is in exclusive mode and taken; change that with nvidia-smi -c DEFAULT, or use another GPU")
	errFull       = errors.New("no room")
)

// Locked returns why a card can take no new workload of any size, or nil.
func (c *Card) Locked() error {
	switch {
	case c.Problem != nil:
		return c.Problem
	case c.Mode == gpu.Prohibited:
		return errProhibited
	case c.Mode == gpu.Exclusive && (c.Busy || c.Reserved.Tenants > 0):
		return errExclusive
	}
	return nil
}

// fit leaves the wording of errFull to Check, since most decisions never show it.
func (p Policy) fit(card *Card, demand Demand) error {
	if err := card.Locked(); err != nil {
		return err
	}
	limit, err := limitOn(demand.Memory, card.Device)
	if err != nil {
		return err
	}
	if memory, milligpu := p.Free(card); limit != size.Unlimited && limit > memory || demand.Milligpu > milligpu {
		return errFull
	}
	return nil
}

// Check returns why a demand does not fit on one card, or nil.
func (p Policy) Check(card *Card, demand Demand) error {
	err := p.fit(card, demand)
	if !errors.Is(err, errFull) {
		return err
	}
	var lacks []string
	memory, milligpu := p.Free(card)
	if limit, _ := limitOn(demand.Memory, card.Device); limit != size.Unlimited && limit > memory {
		lacks = append(lacks, fmt.Sprintf("%s wanted, %s free (of %s, %s is reserved and %s in use outside any limit)",
			size.Format(limit), size.Format(memory), size.Format(card.Usable), size.Format(card.Reserved.Memory), size.Format(card.Outside)))
	}
	if demand.Milligpu > milligpu {
		lacks = append(lacks, fmt.Sprintf("%d milligpu wanted, %d free", demand.Milligpu, milligpu))
	}
	return errors.New(strings.Join(lacks, ", and "))
}

// Choose returns the GPUs for a demand, best first: those on its NUMA nodes, then the fullest or
// the emptiest by memory and then by milligpu, then the lowest index. The order of cards does not matter.
func (p Policy) Choose(cards []Card, demand Demand) ([]gpu.Device, error) {
	type candidate struct {
		*Card
		far              int
		memory, milligpu uint64
	}
	fitting := make([]candidate, 0, len(cards))
	for i := range cards {
		if c := (candidate{Card: &cards[i]}); p.fit(c.Card, demand) == nil {
			if c.memory, c.milligpu = p.Free(c.Card); !slices.Contains(demand.Nodes, c.NUMANode) {
				c.far = 1
			}
			fitting = append(fitting, c)
		}
	}
	chosen := make([]gpu.Device, max(1, demand.Count))
	if len(fitting) < len(chosen) {
		return nil, p.noFit(cards, demand, len(fitting))
	}
	slices.SortFunc(fitting, func(a, b candidate) int {
		fuller := cmp.Or(cmp.Compare(a.memory, b.memory), cmp.Compare(a.milligpu, b.milligpu))
		if p.Spread {
			fuller = -fuller
		}
		return cmp.Or(a.far-b.far, fuller, a.Index-b.Index)
	})
	for i := range chosen {
		chosen[i] = fitting[i].Device
	}
	return chosen, nil
}

// noFit keeps to one line, as runtimes show it.
func (p Policy) noFit(cards []Card, demand Demand, fitting int) error {
	reasons := []string{"no GPU fits; ask for less, or end another workload"}
	if demand.Count > 1 {
		reasons[0] = fmt.Sprintf("%d GPUs are wanted, and room is on %d; ask for less, or end another workload", demand.Count, fitting)
	}
	for i := range cards {
		reasons = append(reasons, fmt.Sprintf("%s: %v", cards[i].Device, cmp.Or(p.Check(&cards[i], demand), errors.New("fits"))))
	}
	return errors.New(strings.Join(reasons, ". "))
}
