package status

import (
	"fmt"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/size"
)

const tolerance = 2 * size.MiB

// Kind names what is amiss, in logs, tables and labels.
type Kind string

// The kinds. docs/sweep.md describes each.
const (
	Unfenced    Kind = "unfenced"
	OverLimit   Kind = "over-limit"
	NoSlot      Kind = "no-slot"
	Uncharged   Kind = "uncharged"
	NoLoader    Kind = "no-loader"
	Shrunk      Kind = "shrunk"
	LostCap     Kind = "lost-cap"
	InexactCap  Kind = "inexact-cap"
	BadLedger   Kind = "bad-ledger"
	GrownLedger Kind = "grown-ledger"
	NoCgroup    Kind = "no-cgroup"
	NoOwner     Kind = "unaccounted"
	NoAnswer    Kind = "gpu-unavailable"
)

// Finding is something amiss with a container or a GPU.
type Finding struct {
	Kind Kind     `json:"kind"`
	GPU  gpu.UUID `json:"gpu,omitzero"`
	Text string   `json:"text"`
}

// Found returns a finding.
func Found(kind Kind, uuid gpu.UUID, format string, args ...any) Finding {
	return Finding{kind, uuid, fmt.Sprintf(format, args...)}
}

// Compare holds NVML's figure for a container against its limits and its ledger, either of which may
// be nil. They are not read at one instant, so believe only what is found twice running.
func Compare(uuid gpu.UUID, held uint64, limits []region.Limit, ledger *region.Usage) (found []Finding) {
	if limit := LimitOn(limits, uuid); limits != nil && held > limit+tolerance {
		found = append(found, Found(OverLimit, uuid, "NVML shows %s, over its limit of %s", size.Format(held), size.Format(limit)))
	}
	if ledger == nil {
		return found
	}
	if charged := chargedOn(ledger, uuid); held > 0 && ledger.Processes == 0 {
		found = append(found, Found(NoSlot, uuid, "it holds %s, and none of its processes runs the library", size.Format(held)))
	} else if held > charged && held-charged > tolerance {
		found = append(found, Found(Uncharged, uuid, "NVML shows %s and its ledger %s", size.Format(held), size.Format(charged)))
	}
	return found
}

// LostCaps returns what the library has said about compute shares that it cannot hold.
func LostCaps(ledger region.Usage) (found []Finding) {
	for _, used := range ledger.GPUs {
		switch {
		case used.Compute == 0:
		case used.Untimed:
			found = append(found, Found(LostCap, used.GPU, "its launches cannot be timed, so its compute share is not held"))
		case used.Unsampled:
			found = append(found, Found(InexactCap, used.GPU, "it cannot read the card's utilisation, so its compute share is held less exactly and nothing is lent"))
		}
	}
	return found
}

// LimitOn is zero for a GPU that the container was not given.
func LimitOn(limits []region.Limit, uuid gpu.UUID) uint64 {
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
