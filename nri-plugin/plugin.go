package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
	"github.com/sirupsen/logrus"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/fence"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/monitor"
	"github.com/gpufence/gpufence/internal/request"
	"github.com/gpufence/gpufence/internal/size"
	"github.com/gpufence/gpufence/internal/status"
	"github.com/gpufence/gpufence/internal/warden"
)

// admitTimeout is well inside NRI's two seconds, after which the container would start unfenced.
const admitTimeout = time.Second

// plugin translates NRI's events into calls of the core.
type plugin struct {
	lifetime context.Context
	runtime  string // the same for one runtime across restarts, and different for another
	launched bool   // by the runtime, which then supplies the configuration

	settings config.Config
	fencer   *fence.Fencer
	warden   *warden.Warden
	monitor  *monitor.Monitor
	broken   error // why a launched plugin has none of them

	// creating keeps a late answer on a lost connection from overtaking the next Synchronize.
	creating sync.RWMutex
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

func (p *plugin) start(settings config.Config, node *gpu.Node) (err error) {
	if p.fencer, err = fence.New(settings, node.Devices); err != nil {
		return err
	}
	p.settings, p.fencer.Use = settings, node.Use
	p.warden = warden.New(settings, p.fencer, node, logrus.StandardLogger())
	if p.monitor, err = monitor.New(settings, node, p.warden.Stats); err != nil {
		return err
	}
	go p.warden.Run(p.lifetime)
	if settings.MetricsAddress != "" {
		go monitor.Serve(p.lifetime, settings.MetricsAddress, p.monitor.Handler(), logrus.StandardLogger())
	}
	return nil
}

// startLaunched takes the settings that the runtime sent or, if it sent none, the usual file's.
func (p *plugin) startLaunched(content string) error {
	settings, err := config.Parse("the plugin's NRI configuration file", []byte(content))
	if content == "" {
		settings, err = config.Load("")
	}
	if err != nil {
		return err
	}
	if settings.DevicePlugin {
		return errors.New("devicePlugin needs a gpufence-nri that runs by itself; turn it off, or start the plugin as a service")
	}
	if err := configureLogging(settings); err != nil {
		return err
	}
	return p.start(settings, gpu.NewNode(settings.NVMLLibrary))
}

// Configure never fails: the runtime would go on without us and fence nobody. With a bad
// configuration we stay, and refuse the containers that ask for a fence.
func (p *plugin) Configure(_ context.Context, content, runtime, version string) (api.EventMask, error) {
	if p.launched {
		p.broken = p.startLaunched(content)
	}
	logrus.WithField("runtime", runtime+" "+version).Debug("configured")
	return 0, nil
}

// Synchronize gets every container that has not exited. The runtime creates none meanwhile.
func (p *plugin) Synchronize(_ context.Context, pods []*api.PodSandbox, containers []*api.Container) ([]*api.ContainerUpdate, error) {
	if p.broken != nil {
		return nil, nil
	}
	p.creating.Lock()
	defer p.creating.Unlock()
	podByID := map[string]*api.PodSandbox{}
	for _, pod := range pods {
		podByID[pod.GetId()] = pod
	}
	var living []warden.Container
	for _, container := range containers {
		workload, err := p.translate(podByID[container.GetPodSandboxId()], container)
		state, fenced := container.GetState(), isFenced(container)
		if state != api.ContainerState_CONTAINER_STOPPED && (fenced || err != nil || workload.WantsFence()) {
			living = append(living, warden.Container{Container: workload, Fenced: fenced, Running: state == api.ContainerState_CONTAINER_RUNNING})
		}
	}
	if err := p.warden.Adopt(adapter, p.runtime, living); err != nil {
		logrus.WithError(err).Error("cannot look for orphans")
	}
	p.monitor.SetConnected(true)
	logrus.WithField("adopted", len(living)).Info("connected to the runtime")
	return nil, nil
}

func (p *plugin) CreateContainer(ctx context.Context, pod *api.PodSandbox, container *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	p.creating.RLock()
	defer p.creating.RUnlock()
	start, log, result := time.Now(), logFor(pod, container), monitor.Untouched
	if p.broken == nil {
		defer func() { p.monitor.Created(result, time.Since(start)) }()
	}
	workload, err := p.translate(pod, container)
	var admission *fence.Admission
	if err == nil {
		admission, err = p.admit(ctx, workload)
	}
	switch {
	case err != nil && p.settings.Mode == config.Audit:
		result = monitor.Spared
		log.WithError(err).Warn("would have refused")
		if err := p.warden.Spare(workload); err != nil {
			log.WithError(err).Error("cannot note that it was created in an audit; create it again before the audit ends")
		}
		return nil, nil, nil
	case err != nil:
		result = monitor.Refused
		log.WithError(err).Warn("refused")
		return nil, nil, fmt.Errorf("gpufence: %w", err)
	case admission == nil:
		return nil, nil, nil
	}
	result = monitor.Fenced
	p.warden.Track(warden.Container{Container: workload, Fenced: true})
	for _, limit := range admission.Limits {
		log.WithFields(logrus.Fields{"gpu": limit.GPU.String(), "limit": size.Format(limit.Memory), "share": request.FormatCompute(limit.Compute)}).Info("fenced")
	}
	adjust := adjustment(admission.Edits)
	log.WithField("took", time.Since(start)).Debug("answered")
	return adjust, nil, nil
}

func (p *plugin) admit(ctx context.Context, workload fence.Container) (*fence.Admission, error) {
	if !workload.WantsFence() {
		return nil, nil
	}
	if p.broken != nil {
		return nil, workload.Request.Source.Wrap(fmt.Errorf("%w; fix it and restart the runtime", p.broken))
	}
	ctx, cancel := context.WithTimeout(ctx, admitTimeout)
	defer cancel()
	return p.fencer.Admit(ctx, workload)
}

func (p *plugin) StartContainer(_ context.Context, pod *api.PodSandbox, container *api.Container) error {
	if isFenced(container) && status.LacksGlibc(int(container.GetPid())) {
		logFor(pod, container).Warn(status.NoLoaderText)
	}
	if p.broken == nil {
		p.warden.Started(container.GetId())
	}
	return nil
}

func (p *plugin) StopContainer(ctx context.Context, pod *api.PodSandbox, container *api.Container) ([]*api.ContainerUpdate, error) {
	return nil, p.RemoveContainer(ctx, pod, container)
}

func (p *plugin) RemoveContainer(_ context.Context, _ *api.PodSandbox, container *api.Container) error {
	if p.broken == nil {
		p.warden.Stopped(container.GetId())
	}
	return nil
}

func logFor(pod *api.PodSandbox, container *api.Container) *logrus.Entry {
	return logrus.WithFields(logrus.Fields{"container": displayName(pod, container), "id": container.GetId()})
}
