package main

import (
	"slices"
	"strings"

	"github.com/containerd/nri/pkg/api"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpufence/gpufence/internal/fence"
	"github.com/gpufence/gpufence/internal/inject"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
)

const adapter = "nri"

func displayName(pod *api.PodSandbox, container *api.Container) string {
	return pod.GetNamespace() + "/" + pod.GetName() + "/" + container.GetName()
}

// translate returns the container even with an error, which is in its annotations.
func (p *plugin) translate(pod *api.PodSandbox, container *api.Container) (fence.Container, error) {
	req, err := request.Annotations{Name: container.GetName(), Container: container.GetAnnotations(), Pod: pod.GetAnnotations()}.Request()
	workload := fence.Container{
		Owner: region.Owner{
			ID: container.GetId(), Name: displayName(pod, container),
			Adapter: adapter, Runtime: p.runtime, Cgroup: container.GetLinux().GetCgroupsPath(),
		},
		Request: req,
		Env:     container.GetEnv(),
	}
	for _, device := range container.GetLinux().GetDevices() {
		workload.Devices = append(workload.Devices, device.ToOCI())
	}
	for _, mount := range container.GetMounts() {
		workload.Mounts = append(workload.Mounts, specs.Mount{Destination: mount.GetDestination()})
	}
	return workload, err
}

func adjustment(edits inject.Edits) *api.ContainerAdjustment {
	adjust := &api.ContainerAdjustment{}
	for _, mount := range api.FromOCIMounts(edits.Mounts) {
		adjust.AddMount(mount)
	}
	for _, entry := range edits.Env {
		name, value, _ := strings.Cut(entry, "=")
		adjust.AddEnv(name, value)
	}
	return adjust
}

func isFenced(container *api.Container) bool {
	return slices.ContainsFunc(container.GetMounts(), func(m *api.Mount) bool { return m.GetDestination() == inject.LibraryPath })
}
