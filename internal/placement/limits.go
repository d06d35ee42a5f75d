package placement

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
	"github.com/gpufence/gpufence/internal/size"
)

// overhead is left out of every share. The driver spends about 9 MiB on each context that it charges
// to no process, so without it shares that add up to 100% could not all be filled.
const overhead = 32 * size.MiB

// Limits works out the limit on each of a container's GPUs.
func Limits(req request.Request, devices []gpu.Device) ([]region.Limit, error) {
	if req.WholeGPUs != 0 && req.WholeGPUs != len(devices) {
		return nil, fmt.Errorf("milligpu stands for %d whole GPUs, and the container has %d; give it as many, or write %d", req.WholeGPUs, len(devices), len(devices)*request.WholeGPU)
	}
	limits := make([]region.Limit, len(devices))
	for i, device := range devices {
		bytes, err := limitOn(req.On(i).Memory, device)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", device, err)
		}
		limits[i] = region.Limit{GPU: device.UUID, Memory: bytes, Compute: req.On(i).Compute}
	}
	return limits, nil
}

// LimitsWherePossible is Limits for a workload that did not choose its GPUs. Those that cannot take
// the limit are left out, with the reason, unless that leaves none.
func LimitsWherePossible(req request.Request, devices []gpu.Device) (limits []region.Limit, leftOut []error, err error) {
	req.WholeGPUs = 0
	for i := range devices {
		one, err := Limits(req, devices[i:i+1])
		if limits = append(limits, one...); err != nil {
			leftOut = append(leftOut, err)
		}
	}
	if len(limits) == 0 && len(leftOut) > 0 {
		return nil, nil, leftOut[0]
	}
	return limits, leftOut, nil
}

// DemandOf returns what a request for GPUs needs on each.
func DemandOf(req request.Request) (Demand, error) {
	if len(req.ByIndex) > 0 {
		return Demand{}, fmt.Errorf("HAMi's numbered variables are for GPUs that a container has already; write %s instead", request.MemoryKey)
	}
	if req.Memory.IsNone() {
		return Demand{}, errors.New("with no memory limit it could take what others have reserved; add a memory limit, or milligpu")
	}
	return Demand{Memory: req.Memory, Milligpu: req.Compute, Count: cmp.Or(req.Devices.Count, req.WholeGPUs)}, nil
}

// Percents returns a limit as whole percentages of a GPU's memory and time. Neither is ever 0.
func Percents(limit region.Limit, device gpu.Device) (memory, compute uint64) {
	percent := func(part, whole uint64) uint64 { return max(1, (min(part, whole)*100+whole/2)/whole) }
	return percent(limit.Memory+overhead, max(1, device.Usable)), percent(cmp.Or(limit.Compute, request.WholeGPU), request.WholeGPU)
}

func limitOn(memory size.Size, device gpu.Device) (uint64, error) {
	if device.Problem != nil {
		return 0, device.Problem
	}
	if memory.IsNone() || memory.Bytes == size.Unlimited {
		return size.Unlimited, nil
	}
	if memory.Share == 0 {
		if memory.Bytes > device.Total {
			return 0, fmt.Errorf("the limit is larger than the card; write %s or less, or 100%%", size.Format(device.Usable))
		}
		if memory.Bytes < size.MiB {
			return 0, errors.New("the limit is too small for any allocation; write a size such as 4Gi")
		}
		return memory.Bytes, nil
	}
	share := device.Usable * memory.Share / size.Whole / size.MiB * size.MiB
	if share <= overhead {
		return 0, fmt.Errorf("that share of %s leaves nothing after the driver's overhead; write a larger one", size.Format(device.Usable))
	}
	return share - overhead, nil
}
