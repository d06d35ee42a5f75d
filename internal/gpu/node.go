package gpu

import (
	"context"
	"errors"
	"sync"
	"time"
)

// maxAge bounds how long a change such as enabling MIG goes unnoticed.
const maxAge = 10 * time.Second

// Node remembers the machine's GPUs for a daemon. NVML can take seconds, or hang, and a runtime that
// waits too long for us starts its container unfenced. So NVML is only ever asked in the background.
type Node struct {
	library string

	mu      sync.Mutex
	driver  *Driver
	devices []Device
	err     error
	readAt  time.Time
	reading chan struct{} // closed when the read in progress ends; nil if there is none
}

// NewNode starts the first read. A driver that is not ready yet is tried again on demand.
func NewNode(library string) *Node {
	n := &Node{library: library}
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

// open returns the driver, once there is one. Its calls can hang, like any of NVML's.
func (n *Node) open(ctx context.Context) (*Driver, error) {
	if _, err := n.Devices(ctx); err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.driver, nil
}

// Use reads what is on a GPU now.
func (n *Node) Use(ctx context.Context, gpu UUID) (Use, error) {
	driver, err := n.open(ctx)
	if err != nil {
		return Use{}, err
	}
	return driver.Use(gpu)
}

// LimitCgroup has the driver itself hold a cgroup to a limit, if it can.
func (n *Node) LimitCgroup(ctx context.Context, gpu UUID, dir string, bytes uint64) error {
	driver, err := n.open(ctx)
	if err != nil {
		return err
	}
	return driver.LimitCgroup(gpu, dir, bytes)
}

func (n *Node) refresh() {
	if n.reading != nil {
		return
	}
	n.reading = make(chan struct{})
	go func(driver *Driver) {
		var (
			devices []Device
			err     error
		)
		if driver == nil {
			driver, err = Open(n.library)
		}
		if err == nil {
			devices, err = driver.Devices()
		}
		n.mu.Lock()
		defer n.mu.Unlock()
		n.driver, n.devices, n.err, n.readAt = driver, devices, err, time.Now()
		close(n.reading)
		n.reading = nil
	}(n.driver)
}
