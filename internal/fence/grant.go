package fence

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/inject"
	"github.com/gpufence/gpufence/internal/placement"
	"github.com/gpufence/gpufence/internal/request"
)

// grant places a container, and returns the specs that can give it its GPUs.
func (f *Fencer) grant(ctx context.Context, c Container) (placed, *inject.Catalog, error) {
	if err := f.mayGrant(c); err != nil {
		return placed{}, nil, err
	}
	devices, err := f.gpus(ctx, placement.Everything)
	if err != nil {
		return placed{}, nil, err
	}
	catalog := inject.ReadCatalog(f.config.CDISpecDirs)
	for i := range devices {
		if devices[i].Problem == nil {
			_, devices[i].Problem = catalog.Find(devices[i])
		}
	}
	p, err := f.place(ctx, c.Owner, c.Request, devices, c.CPUs)
	return p, catalog, err
}

func (f *Fencer) mayGrant(c Container) error {
	allowed := f.config.GrantNamespaces
	switch access := c.access(); {
	case c.Ceiling.Granted:
		return fmt.Errorf("kubelet has given the container its GPU, and an annotation cannot add one; remove %s", request.DevicesKey)
	case c.InPod && !slices.Contains(allowed, "*") && !slices.Contains(allowed, c.Namespace):
		return fmt.Errorf("pods in the namespace %q may not take a GPU by annotation; ask for the resource %s, or have the namespace added to grantNamespaces",
			c.Namespace, f.config.ResourceName)
	case !access.IsEmpty() && !access.IsImageDefault():
		return errors.New("the container has a GPU already, from a device, a variable or privileged mode; remove that, or keep it and write only the limit")
	}
	return nil
}

// weights are the operator's own variables, which carry UUID:PERCENT for each GPU.
func (f *Fencer) weights(p placed) (env []string) {
	var memory, compute []string
	for _, limit := range p.limits {
		device := p.devices[slices.IndexFunc(p.devices, func(d gpu.Device) bool { return d.UUID == limit.GPU })]
		ofMemory, ofTime := placement.Percents(limit, device)
		memory, compute = append(memory, fmt.Sprintf("%s:%d", limit.GPU, ofMemory)), append(compute, fmt.Sprintf("%s:%d", limit.GPU, ofTime))
	}
	for _, name := range f.config.MemoryWeightEnv {
		env = append(env, name+"="+strings.Join(memory, ","))
	}
	for _, name := range f.config.ComputeWeightEnv {
		env = append(env, name+"="+strings.Join(compute, ","))
	}
	return env
}
