package main

import (
	"slices"
	"strings"

	"github.com/containerd/nri/pkg/api"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/gpufence/gpufence/internal/fence"
	"github.com/gpufence/gpufence/internal/inject"
	"github.com/gpufence/gpufence/internal/ocihook"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
)

const adapter = "nri"

func displayName(pod *api.PodSandbox, container *api.Container) string {
	return pod.GetNamespace() + "/" + pod.GetName() + "/" + container.GetName()
}

// translate returns the container even with an error, which is in its annotations.
func (p *plugin) translate(pod *api.PodSandbox, container *api.Container) (fence.Container, error) {
	annotations := request.Annotations{Name: container.GetName(), Container: container.GetAnnotations(), Pod: pod.GetAnnotations()}
	req, err := annotations.Request()
	workload := fence.Container{
		Owner: region.Owner{
			ID: container.GetId(), Name: displayName(pod, container),
			Adapter: adapter, Runtime: p.runtime, Cgroup: container.GetLinux().GetCgroupsPath(),
		},
		Request: req,
		Env:     container.GetEnv(),
		InPod:   true, Namespace: pod.GetNamespace(),
		CPUs: container.GetLinux().GetResources().GetCpu().GetCpus(),
		User: specs.User{UID: container.GetUser().GetUid(), GID: container.GetUser().GetGid()},
	}
	var hooks []specs.Hook
	for _, hook := range container.GetHooks().GetCreateRuntime() {
		hooks = append(hooks, hook.ToOCI())
	}
	workload.Ceiling = ocihook.Ceiling(hooks)
	for _, device := range container.GetLinux().GetDevices() {
		workload.Devices = append(workload.Devices, device.ToOCI())
	}
	for _, mount := range container.GetMounts() {
		workload.Mounts = append(workload.Mounts, specs.Mount{Destination: mount.GetDestination()})
	}
	if err == nil {
		workload.Request, err = workload.Complete(p.settings.Compat, annotations)
	}
	return workload, err
}

func adjustment(edits inject.Edits) *api.ContainerAdjustment {
	adjust := &api.ContainerAdjustment{}
	if edits.Grant != nil {
		addGrant(adjust, edits.Grant)
	}
	for _, mount := range api.FromOCIMounts(edits.Mounts) {
		adjust.AddMount(mount)
	}
	for _, entry := range edits.Env {
		name, value, _ := strings.Cut(entry, "=")
		adjust.AddEnv(name, value)
	}
	return adjust
}

// addGrant spells out NVIDIA's CDI edits where it can. containerd 2.0 ignores a plugin's CDI devices,
// and later ones let those devices' variables replace ours.
func addGrant(adjust *api.ContainerAdjustment, grant *inject.Grant) {
	if grant.Edits == nil {
		logrus.WithError(grant.Problem).Info("left NVIDIA's CDI devices to the runtime, which containerd 2.0 cannot do")
		for _, name := range grant.Names {
			adjust.AddCDIDevice(&api.CDIDevice{Name: name})
		}
		return
	}
	for _, mount := range api.FromOCIMounts(grant.Edits.Mounts) {
		adjust.AddMount(mount)
	}
	for _, device := range api.FromOCILinuxDevices(grant.Edits.Linux.Devices) { // it has the GPU's node at least
		adjust.AddDevice(device)
	}
	if hooks := grant.Edits.Hooks; hooks != nil {
		adjust.AddHooks(api.FromOCIHooks(hooks))
	}
}

func isFenced(container *api.Container) bool {
	return slices.ContainsFunc(container.GetMounts(), func(m *api.Mount) bool { return m.GetDestination() == inject.LibraryPath })
}
