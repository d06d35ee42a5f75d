package status

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/size"
)

// The driver keeps about 9 MiB for each context, and some for itself, that NVML gives to nobody.
const (
	overheadPerProcess = 32 * size.MiB
	overheadPerGPU     = 128 * size.MiB
)

// Memories is the driver, as gpu.Node gives it. Each call returns when its context ends.
type Memories interface {
	Devices(context.Context) ([]gpu.Device, error)
	Use(context.Context, gpu.UUID) (gpu.Use, error)
}

// Reading is what NVML says of one GPU, or why it will not.
type Reading struct {
	Device gpu.Device
	Use    gpu.Use
	Err    error
}

// ReadCards asks all GPUs at once. It leaves out those of a kind that is never fenced.
func ReadCards(ctx context.Context, gpus Memories) (readings []Reading, err error) {
	devices, err := gpus.Devices(ctx)
	for _, device := range devices {
		if device.Total > 0 {
			readings = append(readings, Reading{Device: device})
		} else if device.Minor < 0 { // it is lost
			readings = append(readings, Reading{Device: device, Err: fmt.Errorf("%s: %w", device, device.Problem)})
		}
	}
	var wg sync.WaitGroup
	for i := range readings {
		if r := &readings[i]; r.Err == nil {
			wg.Go(func() { r.Use, r.Err = gpus.Use(ctx, r.Device.UUID) })
		}
	}
	wg.Wait()
	return readings, err
}

// HeldBy returns what each of some processes holds, and the sum.
func (r Reading) HeldBy(pids []int) (held map[int]uint64, total uint64) {
	held = map[int]uint64{}
	for _, pid := range pids {
		if bytes := r.Use.ByPID[pid]; bytes > 0 && held[pid] == 0 { // cgroup v1 can list a PID twice
			held[pid], total = bytes, total+bytes
		}
	}
	return held, total
}

// Unattributed returns the memory of no living process, if it is more than the driver's own.
func (r Reading) Unattributed() uint64 {
	var owned, overhead uint64 = 0, overheadPerGPU
	for pid, bytes := range r.Use.ByPID {
		if pid > 0 && isAlive(pid) {
			owned, overhead = owned+bytes, overhead+overheadPerProcess
		}
	}
	if r.Use.Total <= owned+overhead {
		return 0
	}
	return r.Use.Total - owned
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
