// Package fence is the core that every adapter calls: admit a workload, and release it. Both calls
// can be repeated.
package fence

import (
	"context"
	"errors"
	"path/filepath"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/inject"
	"github.com/gpufence/gpufence/internal/library"
	"github.com/gpufence/gpufence/internal/placement"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
)

// Inventory lists the machine's GPUs. It is called only for a workload that asks for a fence.
type Inventory func(context.Context) ([]gpu.Device, error)

// Fencer admits and releases workloads.
type Fencer struct {
	Store     region.Store
	config    config.Config
	inventory Inventory
	library   *library.Publisher
}

// New returns a Fencer. It touches nothing until the first Admit.
func New(config config.Config, inventory Inventory) (*Fencer, error) {
	store, err := region.NewStore(config.StateDir)
	return &Fencer{Store: store, config: config, inventory: inventory, library: &library.Publisher{Source: config.Library, Dir: config.LibraryDir}}, err
}

// Container is what the core needs to know of a container.
type Container struct {
	Owner   region.Owner
	Request request.Request
	Devices []specs.LinuxDevice
	Mounts  []specs.Mount
	Env     []string
}

func (c Container) access() placement.Access { return placement.AccessOf(c.Devices, c.Mounts, c.Env) }

// WantsFence reports whether Admit would fence or refuse the container, and not leave it untouched.
func (c Container) WantsFence() bool {
	return !c.Request.IsEmpty() && (c.Request.Source.Aimed || !c.access().IsEmpty())
}

// Admission is a fence that is ready to be applied.
type Admission struct {
	Region region.Region
	Limits []region.Limit
	Edits  inject.Edits
}

var errNoGPU = errors.New("the container has no GPU to limit; give it one, such as the CDI device nvidia.com/gpu=0, or remove the limit")

// Admit makes a container's region and returns the edits that fence it. It returns nil for a
// container that is to stay untouched. After an error nothing is left behind.
func (f *Fencer) Admit(ctx context.Context, c Container) (*Admission, error) {
	if !c.WantsFence() {
		return nil, nil
	}
	admission, err := f.admit(ctx, c)
	if err != nil {
		return nil, c.Request.Source.Wrap(err)
	}
	return admission, nil
}

func (f *Fencer) admit(ctx context.Context, c Container) (*Admission, error) {
	how := c.Request.Injection
	if how == "" {
		how = f.config.Injection
	}
	if err := inject.CheckMounts(c.Mounts, how); err != nil {
		return nil, err
	}
	limits, err := f.Limits(ctx, c)
	if err != nil {
		return nil, err
	}
	fence := inject.Fence{Limits: limits, PreloadList: filepath.Join(f.config.LibraryDir, "ld.so.preload")}
	if fence.Library, err = f.library.Publish(); err != nil {
		return nil, err
	}
	if err := library.Place(fence.PreloadList, []byte(inject.PreloadList), 0o444); err != nil {
		return nil, err
	}
	c.Owner.Origins = originsOf(c.Request)
	if fence.Region, err = f.Store.Create(c.Owner, limits, f.config.Policy()); err != nil {
		return nil, err
	}
	return &Admission{Region: fence.Region, Limits: limits, Edits: fence.Container(how, c.Env)}, nil
}

func originsOf(req request.Request) region.Origins {
	return region.Origins{Memory: req.MemorySource, Compute: req.ComputeSource}
}

// Limits works out a container's limits, and changes nothing.
func (f *Fencer) Limits(ctx context.Context, c Container) ([]region.Limit, error) {
	devices, err := f.gpus(ctx, c.access())
	if err != nil {
		return nil, err
	}
	return placement.Limits(c.Request, devices)
}

func (f *Fencer) gpus(ctx context.Context, access placement.Access) ([]gpu.Device, error) {
	if access.IsEmpty() {
		return nil, errNoGPU
	}
	devices, err := f.inventory(ctx)
	if err != nil {
		return nil, err
	}
	if devices, err = access.Select(devices); err == nil && len(devices) == 0 {
		err = errors.New("NVML lists no GPU that this could apply to; check nvidia-smi -L, or remove the limit")
	}
	return devices, err
}

// Release removes a container's region, and returns the record that is kept of it. It returns nil if
// there was no region.
func (f *Fencer) Release(id string) (*region.Exit, error) {
	return f.Store.Retire(f.Store.Region(id))
}
