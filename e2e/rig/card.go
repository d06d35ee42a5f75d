package rig

import (
	"fmt"
	"slices"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpufence/gpufence/internal/gpu"
)

// Card is the first GPU, real or simulated, as NVML shows it from outside every fence.
type Card struct {
	gpu.Device
	Driver string
	handle nvml.Device
}

// OpenCard loads the NVML that this process's environment leads to.
func OpenCard() (*Card, error) {
	driver, err := gpu.Open("")
	if err != nil {
		return nil, err
	}
	defer driver.Close()
	devices, err := driver.Devices()
	if err != nil || len(devices) == 0 {
		return nil, fmt.Errorf("no GPU: %w", err)
	}
	if ret := nvml.Init(); ret != nvml.SUCCESS {
		return nil, ret
	}
	card := &Card{Device: devices[0]}
	card.Driver, _ = nvml.SystemGetDriverVersion() // both were read a moment ago
	card.handle, _ = nvml.DeviceGetHandleByIndex(0)
	return card, card.Problem
}

// IsSimulated reports whether the card is the simulator's.
func (c *Card) IsSimulated() bool { return strings.Contains(c.Name, "Simulated") }

// Describe says what the figures that follow were measured on.
func (c *Card) Describe() string {
	if c.IsSimulated() {
		return "a SIMULATED GPU; no figure here is a real card's"
	}
	return fmt.Sprintf("a real GPU: %s, driver %s", c.Name, c.Driver)
}

// Only is the variable that makes this card CUDA's device 0.
func (c *Card) Only() string { return "CUDA_VISIBLE_DEVICES=" + c.UUID.String() }

// UsedBy returns the bytes that NVML puts down to some processes.
func (c *Card) UsedBy(pids ...int) (uint64, error) {
	byPID := map[uint32]uint64{}
	for _, list := range []func() ([]nvml.ProcessInfo, nvml.Return){c.handle.GetComputeRunningProcesses, c.handle.GetGraphicsRunningProcesses} {
		processes, ret := list()
		if ret != nvml.SUCCESS {
			return 0, fmt.Errorf("list the GPU's processes: %w", ret)
		}
		for _, process := range processes {
			if slices.Contains(pids, int(process.Pid)) {
				byPID[process.Pid] = max(byPID[process.Pid], process.UsedGpuMemory)
			}
		}
	}
	var total uint64
	for _, bytes := range byPID {
		total += bytes
	}
	return total, nil
}

// Used returns the bytes in use on the whole card.
func (c *Card) Used() (uint64, error) {
	memory, ret := c.handle.GetMemoryInfo_v2()
	if ret != nvml.SUCCESS {
		return 0, fmt.Errorf("read the GPU's memory: %w", ret)
	}
	return memory.Used, nil
}
