// Package deviceplugin sells GPUs to kubelet in thousandths. It keeps no books: kubelet says what is
// free each time it asks, and remembers each grant across restarts.
package deviceplugin

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/sirupsen/logrus"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpufence/gpufence/internal/cdi"
	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/fence"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/inject"
	"github.com/gpufence/gpufence/internal/ocihook"
	"github.com/gpufence/gpufence/internal/placement"
)

// GPUs is the driver, as gpu.Node gives it. Each call returns when its context ends.
type GPUs interface {
	Devices(context.Context) ([]gpu.Device, error)
	Use(context.Context, gpu.UUID) (gpu.Use, error)
}

// Plugin is safe for concurrent use.
type Plugin struct {
	settings config.Config
	hook     ocihook.Program
	gpus     GPUs
	fencer   *fence.Fencer
	grants   *cdi.Grants
	log      logrus.FieldLogger

	mu      sync.Mutex
	known   []gpu.Device
	catalog *inject.Catalog
	stamps  []string // of the files that it was read from

	warnings sync.Map // the latest cause, by subject
}

// New returns a plugin that offers nothing until Run. hook is as the runtime is to call it.
func New(settings config.Config, hook ocihook.Program, gpus GPUs, log logrus.FieldLogger) (p *Plugin, err error) {
	if len(settings.CDISpecDirs) == 0 {
		return nil, errors.New("cdiSpecDirs is empty; list the runtime's directories of CDI specs")
	}
	p = &Plugin{
		settings: settings, hook: hook, gpus: gpus, log: log.WithField("resource", settings.ResourceName),
	}
	if p.fencer, err = fence.New(settings, gpus.Devices); err != nil {
		return nil, err
	}
	p.fencer.Use = gpus.Use
	if p.grants, err = cdi.Dir(settings.CDISpecDirs[len(settings.CDISpecDirs)-1]).Grants(hook); err != nil {
		return nil, err
	}
	return p, nil
}

// warn logs a lasting condition once, and again when its cause changes. A nil cause ends it.
func (p *Plugin) warn(subject, message string, cause error) {
	if cause == nil {
		if before, was := p.warnings.LoadAndDelete(subject); was {
			p.log.WithField("warning", before).Info("resolved")
		}
		return
	}
	text := message + ": " + cause.Error()
	if before, _ := p.warnings.Swap(subject, text); before != text {
		p.log.WithError(cause).Warn(message)
	}
}

// refuse words an error for the pod's status, where kubelet puts it.
func (p *Plugin) refuse(amount int, cause error) error {
	p.log.WithError(cause).WithField("amount", amount).Warn("refused")
	return fmt.Errorf("gpufence: %s: %d: %w", p.settings.ResourceName, amount, cause)
}

// prefer chooses among the devices that kubelet offers. Its topology manager has narrowed those to the
// pod's NUMA nodes, if it is to.
func (p *Plugin) prefer(ctx context.Context, r *api.ContainerPreferredAllocationRequest) ([]string, error) {
	demand, err := demandFor(int(r.GetAllocationSize()))
	if err != nil {
		return nil, err
	}
	offered, err := parseIDs(r.GetAvailableDeviceIDs(), r.GetMustIncludeDeviceIDs())
	if err != nil {
		return nil, err
	}
	insisted, _ := parseIDs(r.GetMustIncludeDeviceIDs()) // they have just been read
	chosen, crowded, err := choose(p.fencer.PlacementPolicy(), p.cards(ctx, p.stock(ctx)), demand, offered, insisted)
	if err != nil {
		return nil, err
	}
	if crowded {
		p.log.WithField("gpus", fmt.Sprint(chosen)).Warn("kubelet has room only where something that it does not count holds memory or a share; the pod may not get all of its grant")
	}
	return pick(chosen, int(demand.Milligpu), offered, insisted), nil
}

// grant turns the devices that kubelet has settled on, which need not be those we preferred, into CDI
// devices alone. A runtime that cannot resolve the fence then creates no container.
func (p *Plugin) grant(ctx context.Context, ids []string) ([]*api.CDIDevice, error) {
	demand, err := demandFor(len(ids))
	if err != nil {
		return nil, err
	}
	held, err := parseIDs(ids)
	if err != nil {
		return nil, err
	}
	if len(held) > demand.Count {
		return nil, fmt.Errorf("it would be split over %d GPUs; ask for an amount that one GPU has free; %s", len(held), initAdvice)
	}
	var names []string
	for _, it := range p.stock(ctx) {
		if held.count(it.UUID) != int(demand.Milligpu) {
			continue
		}
		if err := p.fencer.PlacementPolicy().Check(&placement.Card{Device: it.Device}, demand); err != nil {
			return nil, fmt.Errorf("%s: %w", it.Device, err)
		}
		names = append(names, it.cdiName)
	}
	if len(names) < demand.Count {
		return nil, errUnlisted
	}
	p.log.WithFields(logrus.Fields{"amount": len(ids), "gpus": fmt.Sprint(names)}).Info("granted")
	var devices []*api.CDIDevice
	for _, name := range append(names, cdi.Grant(len(ids)).String()) {
		devices = append(devices, &api.CDIDevice{Name: name})
	}
	return devices, nil
}
