package main

import (
	"context"
	"fmt"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
	"github.com/sirupsen/logrus"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/fence"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/size"
)

// admitTimeout is well inside NRI's two seconds, after which the container would start unfenced.
const admitTimeout = time.Second

// plugin translates NRI's events into calls of the core.
type plugin struct {
	launched bool // by the runtime, which then supplies the configuration
	fencer   *fence.Fencer
	broken   error // why a launched plugin has no fencer
}

// The stub finds handlers by their signatures, and would skip a wrong one in silence.
var _ interface {
	stub.ConfigureInterface
	stub.SynchronizeInterface
	stub.CreateContainerInterface
	stub.StartContainerInterface
	stub.StopContainerInterface
	stub.RemoveContainerInterface
} = (*plugin)(nil)

func (p *plugin) configure(settings config.Config) (err error) {
	if err := configureLogging(settings); err != nil {
		return err
	}
	p.fencer, err = fence.New(settings, gpu.NewNode(settings.NVMLLibrary).Devices)
	return err
}

// Configure never fails: the runtime would go on without us and fence nobody. With a bad
// configuration we stay, and refuse the containers that ask for a fence.
func (p *plugin) Configure(_ context.Context, content, runtime, version string) (api.EventMask, error) {
	if p.launched {
		settings, err := config.Parse("the plugin's NRI configuration file", []byte(content))
		if content == "" {
			settings, err = config.Load("")
		}
		if err == nil {
			err = p.configure(settings)
		}
		p.broken = err
	}
	logrus.WithField("runtime", runtime+" "+version).Debug("configured")
	return 0, nil
}

// Synchronize is the runtime's last step before it sends us containers.
func (p *plugin) Synchronize(_ context.Context, _ []*api.PodSandbox, containers []*api.Container) ([]*api.ContainerUpdate, error) {
	logrus.WithField("containers", len(containers)).Info("connected to the runtime")
	return nil, nil
}

func (p *plugin) CreateContainer(ctx context.Context, pod *api.PodSandbox, container *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	log := logFor(pod, container)
	admission, err := p.admit(ctx, pod, container)
	if err != nil {
		log.WithError(err).Warn("refused")
		return nil, nil, fmt.Errorf("gpufence: %w", err)
	}
	if admission == nil {
		return nil, nil, nil
	}
	for _, limit := range admission.Limits {
		log.WithFields(logrus.Fields{"gpu": limit.GPU.String(), "limit": size.Format(limit.Memory)}).Info("fenced")
	}
	return adjustment(admission.Edits), nil, nil
}

func (p *plugin) admit(ctx context.Context, pod *api.PodSandbox, container *api.Container) (*fence.Admission, error) {
	workload, err := translate(pod, container)
	if err != nil || workload.Request.IsEmpty() {
		return nil, err
	}
	if p.broken != nil {
		return nil, workload.Request.Source.Wrap(fmt.Errorf("%w; fix it and restart the runtime", p.broken))
	}
	ctx, cancel := context.WithTimeout(ctx, admitTimeout)
	defer cancel()
	return p.fencer.Admit(ctx, workload)
}

func (p *plugin) StartContainer(_ context.Context, pod *api.PodSandbox, container *api.Container) error {
	if isFenced(container) && lacksGlibc(container.GetPid()) {
		logFor(pod, container).Warn("the image has no glibc loader, so the library may not load; NVIDIA's driver needs one too")
	}
	return nil
}

func (p *plugin) StopContainer(_ context.Context, pod *api.PodSandbox, container *api.Container) ([]*api.ContainerUpdate, error) {
	p.release(pod, container)
	return nil, nil
}

func (p *plugin) RemoveContainer(_ context.Context, pod *api.PodSandbox, container *api.Container) error {
	p.release(pod, container)
	return nil
}

// release reports no error to the runtime, where it would only keep the container from going away.
func (p *plugin) release(pod *api.PodSandbox, container *api.Container) {
	if p.fencer == nil {
		return
	}
	log := logFor(pod, container)
	usage, _ := p.fencer.Store.Region(container.GetId()).Usage() // most containers have none
	if err := p.fencer.Release(container.GetId()); err != nil {
		log.WithError(err).Error("cannot release")
		return
	}
	for _, used := range usage.GPUs {
		log.WithFields(logrus.Fields{
			"gpu": used.GPU.String(), "peak": size.Format(used.Peak), "refusals": used.Refusals, "processes": usage.Claims,
		}).Info("released")
	}
}

func logFor(pod *api.PodSandbox, container *api.Container) *logrus.Entry {
	return logrus.WithFields(logrus.Fields{"container": displayName(pod, container), "id": container.GetId()})
}
