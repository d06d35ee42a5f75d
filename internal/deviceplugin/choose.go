package deviceplugin

import (
	"fmt"
	"slices"

	"github.com/gpufence/gpufence/internal/cdi"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/placement"
	"github.com/gpufence/gpufence/internal/size"
)

const initAdvice = "kubelet hands an init container's share on to the next container, so ask for the same amount in both"

// demandFor reads the amount that one container asks for.
func demandFor(amount int) (placement.Demand, error) {
	switch whole := amount / perGPU * perGPU; {
	case amount < 1 || amount > cdi.MaxGrantedGPUs*perGPU:
		return placement.Demand{}, fmt.Errorf("ask for 1 to %d", cdi.MaxGrantedGPUs*perGPU)
	case amount > perGPU && amount != whole:
		return placement.Demand{}, fmt.Errorf("more than one GPU must be whole GPUs; ask for %d or %d", whole, whole+perGPU)
	}
	each := uint64(min(amount, perGPU))
	return placement.Demand{Memory: size.Size{Share: each * size.Whole / perGPU}, Milligpu: each, Count: max(1, amount/perGPU)}, nil
}

// asKubeletSees returns the cards with everything that kubelet does not offer as reserved. Its books
// are the ones that count: they also hold the pods whose containers are not running just now.
func asKubeletSees(cards []placement.Card, offered holding) []placement.Card {
	seen := make([]placement.Card, len(cards))
	for i, card := range cards {
		taken := uint64(perGPU - offered.count(card.UUID))
		seen[i].Device = card.Device
		seen[i].Reserved.Milligpu, seen[i].Reserved.Memory = taken, card.Usable*taken/perGPU
	}
	return seen
}

// choose returns the GPUs for a demand, among them those of the devices that kubelet insists on.
// cards say what is on each GPU, by kubelet's doing or not. crowded means that only kubelet's books
// have room. That is no refusal: the room may be a dying pod's, and a refused pod is never tried again.
func choose(policy placement.Policy, cards []placement.Card, demand placement.Demand, offered, insisted holding) (chosen []gpu.Device, crowded bool, err error) {
	if len(insisted) > demand.Count {
		return nil, false, fmt.Errorf("it would be split over %d GPUs; %s", len(insisted), initAdvice)
	}
	var sold, actual []placement.Card
	for i, card := range asKubeletSees(cards, offered) {
		if insisted.count(card.UUID) > 0 {
			if err := policy.Check(&card, demand); err != nil {
				return nil, false, fmt.Errorf("%s: %w; %s", card.Device, err, initAdvice)
			}
			chosen = append(chosen, card.Device)
			continue
		}
		sold = append(sold, card)
		card.Reserved.Memory = max(card.Reserved.Memory, cards[i].Reserved.Memory)
		card.Reserved.Milligpu = max(card.Reserved.Milligpu, cards[i].Reserved.Milligpu)
		card.Outside = cards[i].Outside
		actual = append(actual, card)
	}
	if len(chosen) < len(insisted) {
		return nil, false, errUnlisted
	}
	if demand.Count -= len(chosen); demand.Count == 0 {
		return chosen, false, nil
	}
	rest, err := policy.Choose(actual, demand)
	if crowded = err != nil; crowded {
		rest, err = policy.Choose(sold, demand)
	}
	return slices.Concat(chosen, rest), crowded, err
}

// pick returns the IDs of some milligpu on each chosen GPU: those insisted on, then the lowest.
func pick(chosen []gpu.Device, each int, offered, insisted holding) (ids []string) {
	for _, device := range chosen {
		more := each - insisted.count(device.UUID)
		for part := range perGPU {
			if insisted.has(device.UUID, part) {
				ids = append(ids, deviceID(device.UUID, part))
			} else if more > 0 && offered.has(device.UUID, part) {
				ids, more = append(ids, deviceID(device.UUID, part)), more-1
			}
		}
	}
	return ids
}
