// Package fence is the core that every adapter calls: admit a workload, and release it. Both calls
// can be repeated.
package fence

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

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
	Store region.Store
	// Use reads what is on a GPU, when a workload asks for GPUs and in Set. Callers that do either must set it.
	Use func(context.Context, gpu.UUID) (gpu.Use, error)
	// Warn is told of each GPU that placement passed over. It starts as a line in the log.
	Warn func(region.Owner, error)

	config    config.Config
	inventory Inventory
	library   *library.Publisher
}

// New returns a Fencer. It touches nothing until the first Admit.
func New(config config.Config, inventory Inventory) (*Fencer, error) {
	store, err := region.NewStore(config.StateDir)
	return &Fencer{
		Store: store, config: config, inventory: inventory, library: &library.Publisher{Source: config.Library, Dir: config.LibraryDir},
		Warn: func(owner region.Owner, err error) {
			logrus.WithFields(logrus.Fields{"container": owner.Name, "id": owner.ID}).WithError(err).Warn("passed over a GPU")
		},
	}, err
}

// Container is what the core needs to know of a container.
type Container struct {
	Owner   region.Owner
	Request request.Request
	Ceiling request.Request // what kubelet granted, if it did
	Devices []specs.LinuxDevice
	Mounts  []specs.Mount
	Env     []string

	// The rest bears only on a request for GPUs.
	InPod     bool
	Namespace string // the pod's
	CPUs      string // its cpuset
	User      specs.User
}

func (c Container) access() placement.Access { return placement.AccessOf(c.Devices, c.Mounts, c.Env) }

// Complete returns the container's request with what it leaves open taken from other tools' settings,
// if it has or asks for a GPU, and then from the defaults.
func (c Container) Complete(compat []config.Compat, annotations request.Annotations) (req request.Request, err error) {
	if req = c.Request; len(compat) == 0 || req.Devices.IsNone() && c.access().IsEmpty() {
		return req.WholeIfUnsized(), nil
	}
	if slices.Contains(compat, config.KAI) {
		req, err = req.WithKAI(annotations)
	}
	if err == nil && slices.Contains(compat, config.HAMi) {
		req, err = req.WithHAMi(func(name string) string { return inject.Getenv(c.Env, name) })
	}
	if err != nil {
		return request.Request{}, err
	}
	return req.WholeIfUnsized(), nil
}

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

var errNoGPU = errors.New("the container has no GPU to limit; give it one, with " + request.DevicesKey +
	"=auto or a CDI device such as nvidia.com/gpu=0, or remove the limit")

// Admit makes a container's region and returns the edits that fence it. It returns nil for a
// container that is to stay untouched. After an error nothing is left behind.
func (f *Fencer) Admit(ctx context.Context, c Container) (*Admission, error) {
	if !c.WantsFence() {
		return nil, nil
	}
	admission, err := f.admit(ctx, c)
	if err != nil {
		return nil, cmp.Or(c.Request.DevicesSource, c.Request.Source).Wrap(err)
	}
	return admission, nil
}

func (f *Fencer) admit(ctx context.Context, c Container) (_ *Admission, err error) {
	how := cmp.Or(c.Request.Injection, f.config.Injection)
	if c.Ceiling.Granted { // env -i must not shed what kubelet has sold
		how = request.InjectFile
	}
	if err := cmp.Or(inject.CheckStacking(c.Mounts, c.Env), inject.CheckMounts(c.Mounts, how)); err != nil {
		return nil, err
	}
	var (
		p       placed
		catalog *inject.Catalog
	)
	if c.Owner.Origins = region.OriginsOf(c.Request); c.Request.Devices.IsNone() {
		p, err = f.keep(ctx, c)
	} else {
		p, catalog, err = f.grant(ctx, c)
	}
	if err != nil {
		return nil, err
	}
	edits, err := f.edits(p, how, c.Env)
	if err == nil && catalog != nil {
		edits, err = catalog.Grant(edits, p.devices, c.User)
	}
	if err != nil {
		return nil, errors.Join(err, f.Store.Remove(p.region))
	}
	return &Admission{Region: p.region, Limits: p.limits, Edits: edits}, nil
}

// keep makes the region of a container that came with its GPUs. Whoever gave it those has decided, so
// its limits count as reservations and are never refused for lack of room.
func (f *Fencer) keep(ctx context.Context, c Container) (placed, error) {
	p, err := f.limits(ctx, &c)
	if err == nil {
		p.region, err = f.Store.Create(c.Owner, p.limits, f.config.Policy())
	}
	return p, err
}

func (f *Fencer) edits(p placed, how request.Injection, env []string) (edits inject.Edits, err error) {
	fence := inject.Fence{Region: p.region, Limits: p.limits, PreloadList: filepath.Join(f.config.LibraryDir, "ld.so.preload")}
	if fence.Library, err = f.library.Publish(); err != nil {
		return edits, err
	}
	edits = fence.Container(how, env)
	edits.Env = append(edits.Env, f.weights(p)...)
	return edits, library.Place(fence.PreloadList, []byte(inject.PreloadList), 0o444)
}

// Limits works out the limits on the GPUs that a container has, and changes nothing.
func (f *Fencer) Limits(ctx context.Context, c Container) ([]region.Limit, error) {
	p, err := f.limits(ctx, &c)
	return p.limits, err
}

// limits notes in c's origins what its ceiling lowered.
func (f *Fencer) limits(ctx context.Context, c *Container) (p placed, err error) {
	if p.devices, err = f.gpus(ctx, c.access()); err != nil {
		return p, err
	}
	if p.limits, err = placement.Limits(c.Request, p.devices); err == nil && c.Ceiling.Granted {
		err = lowerTo(c.Ceiling, p.devices, p.limits, &c.Owner.Origins)
	}
	return p, err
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
