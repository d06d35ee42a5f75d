package gpu

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

const (
	// maxAge bounds how long a change such as enabling MIG goes unnoticed.
	maxAge = 10 * time.Second
	// describeTimeout bounds how long one GPU holds up the list of all.
	describeTimeout = 4 * time.Second
)

// Node remembers the machine's GPUs for a daemon. NVML can take seconds, or hang, and a runtime that
// waits too long for us starts its container unfenced. So NVML is only ever asked in the background.
type Node struct {
	library string

	mu      sync.Mutex
	driver  *Driver
	devices []Device
	lines   map[int]*line // by index
	err     error
	readAt  time.Time
	reading chan struct{} // closed when the read in progress ends; nil if there is none
}

// NewNode starts the first read. A driver that is not ready yet is tried again on demand.
func NewNode(library string) *Node {
	n := &Node{library: library, lines: map[int]*line{}}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.refresh()
	return n
}

// Devices returns the latest list. Only when there is none does it wait, until ctx ends.
func (n *Node) Devices(ctx context.Context) ([]Device, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.devices == nil || time.Since(n.readAt) > maxAge {
		n.refresh()
	}
	if n.devices != nil {
		return n.devices, nil
	}
	reading := n.reading
	n.mu.Unlock()
	select {
	case <-reading:
	case <-ctx.Done():
	}
	n.mu.Lock()
	if n.devices == nil && n.err == nil {
		return nil, errors.New("NVML has not answered yet; try again, and check that nvidia-smi works on this machine")
	}
	return n.devices, n.err
}

func (n *Node) line(index int) *line {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.lines[index] == nil {
		n.lines[index] = newLine()
	}
	return n.lines[index]
}

// askGPU makes a call about one GPU, and waits for it until ctx ends.
func askGPU[T any](ctx context.Context, n *Node, gpu UUID, call func(*Driver) (T, error)) (answer T, err error) {
	devices, err := n.Devices(ctx)
	if err != nil {
		return answer, err
	}
	index := slices.IndexFunc(devices, func(d Device) bool { return d.UUID == gpu })
	if index < 0 {
		return answer, fmt.Errorf("NVML does not list %s; check nvidia-smi -L", gpu)
	}
	n.mu.Lock()
	driver := n.driver
	n.mu.Unlock()
	return ask(ctx, n.line(index), func() (T, error) { return call(driver) })
}

// Use reads what is on a GPU now. It gives up when ctx ends.
func (n *Node) Use(ctx context.Context, gpu UUID) (Use, error) {
	return askGPU(ctx, n, gpu, func(d *Driver) (Use, error) { return d.Use(gpu) })
}

// Utilization is Driver.Utilization, and gives up when ctx ends.
func (n *Node) Utilization(ctx context.Context, gpu UUID) (uint32, error) {
	return askGPU(ctx, n, gpu, func(d *Driver) (uint32, error) { return d.Utilization(gpu) })
}

// LimitCgroup has the driver itself hold a cgroup to a limit, if it can. It gives up when ctx ends.
func (n *Node) LimitCgroup(ctx context.Context, gpu UUID, dir string, bytes uint64) error {
	_, err := askGPU(ctx, n, gpu, func(d *Driver) (struct{}, error) { return struct{}{}, d.LimitCgroup(gpu, dir, bytes) })
	return err
}

// list is Driver.Devices with each GPU asked apart. One that does not answer stays as it was known.
func (n *Node) list(driver *Driver, known []Device) ([]Device, error) {
	count, ret := driver.lib.DeviceGetCount()
	if ret != nvml.SUCCESS {
		return nil, fmt.Errorf("count GPUs: %w; check that nvidia-smi works on this machine", ret)
	}
	ctx, cancel := context.WithTimeout(context.Background(), describeTimeout)
	defer cancel()
	devices := make([]Device, count)
	var wg sync.WaitGroup
	for i := range devices {
		wg.Go(func() {
			device, err := ask(ctx, n.line(i), func() (Device, error) {
				device := Device{Index: i, Minor: -1}
				device.Problem = driver.describe(&device)
				return device, nil
			})
			if err != nil && len(known) == count {
				device = known[i]
			} else if err != nil {
				device = Device{Index: i, Minor: -1, Problem: err}
			}
			devices[i] = device
		})
	}
	wg.Wait()
	return devices, nil
}

func (n *Node) refresh() {
	if n.reading != nil {
		return
	}
	n.reading = make(chan struct{})
	go func(driver *Driver, known []Device) {
		var (
			devices []Device
			err     error
		)
		if driver == nil {
			driver, err = Open(n.library)
		}
		if err == nil {
			devices, err = n.list(driver, known)
		}
		n.mu.Lock()
		defer n.mu.Unlock()
		n.driver, n.devices, n.err, n.readAt = driver, devices, err, time.Now()
		close(n.reading)
		n.reading = nil
	}(n.driver, n.devices)
}
