package status

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/gpufence/gpufence/internal/gpu"
)

// Holder is one process's part of one GPU.
type Holder struct {
	PID      *int     `json:"pid"`      // on the host
	InnerPID int      `json:"innerPid"` // in its own namespace
	Command  string   `json:"command"`
	GPU      gpu.UUID `json:"gpu"`
	NVML     *uint64  `json:"nvmlBytes"`
	Charged  *Charged `json:"ledger"` // nil for a process that does not run the library
}

// Charged is what a ledger says of one process.
type Charged struct {
	Used    uint64 `json:"usedBytes"`
	Context uint64 `json:"contextBytes"`
	Buffer  uint64 `json:"bufferBytes"`
	Managed uint64 `json:"managedBytes"`
}

func (h Holder) held() uint64 {
	if h.Charged != nil {
		return h.Charged.Used
	}
	return *h.NVML
}

// holders joins the ledger's slots with NVML's processes, the largest first.
func (r *Reader) holders(c Container, cards []Reading) []Holder {
	var processes []Holder
	for _, pid := range slices.Compact(slices.Sorted(slices.Values(c.pids))) {
		if process, ok := describe(pid); ok {
			processes = append(processes, process)
		}
	}
	holders := []Holder{}
	for _, card := range cards {
		for _, process := range processes {
			if bytes := card.Use.ByPID[*process.PID]; bytes > 0 {
				process.GPU, process.NVML = card.Device.UUID, &bytes
				holders = append(holders, process)
			}
		}
	}
	usage, _ := r.store.Region(c.ID).UsageBySlot() // that it is missing or bad is among the findings
	for _, slot := range usage.Slots {
		for i, held := range slot.GPUs {
			if held.Used == 0 {
				continue
			}
			uuid := usage.GPUs[i].GPU
			at := slices.IndexFunc(holders, func(h Holder) bool { return h.InnerPID == slot.PID && h.GPU == uuid && h.Charged == nil })
			if at < 0 {
				process := Holder{InnerPID: slot.PID}
				if known := slices.IndexFunc(processes, func(h Holder) bool { return h.InnerPID == slot.PID }); known >= 0 {
					process = processes[known]
				}
				process.GPU = uuid
				at, holders = len(holders), append(holders, process)
			}
			holders[at].Charged = &Charged{held.Used, held.Context, held.Used - min(held.Used, add(held.Context, held.Managed)), held.Managed}
		}
	}
	slices.SortStableFunc(holders, func(a, b Holder) int { return cmp.Compare(b.held(), a.held()) })
	return holders
}

func describe(pid int) (process Holder, ok bool) {
	content, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	process = Holder{PID: &pid, InnerPID: pid}
	for line := range strings.Lines(string(content)) { // the kernel escapes a newline in a name
		switch key, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ":\t"); key {
		case "Name":
			process.Command = value
		case "NSpid":
			process.InnerPID, _ = strconv.Atoi(value[strings.LastIndexByte(value, '\t')+1:])
		}
	}
	return process, err == nil
}
