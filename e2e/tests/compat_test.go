package tests

import (
	"testing"

	"github.com/gpufence/gpufence/e2e/rig"
	"github.com/gpufence/gpufence/e2e/sim"
	"github.com/gpufence/gpufence/internal/request"
)

func TestHAMisVariablesAndKAIsAnnotationsHold(t *testing.T) {
	w := newWorld(t, sim.GPU{}, sim.GPU{})
	node := w.node(rig.NodeOptions{CDI: true, Config: "compat: [hami, kai]\n"})
	for _, c := range []struct {
		pod   annotations
		env   []string
		limit uint64
	}{
		{nil, []string{"CUDA_DEVICE_MEMORY_LIMIT=2g"}, 2 * gib},
		{annotations{"gpu-fraction": "0.25"}, nil, quarterOfCard},
		{annotations{"gpu-memory": "2000", "gpu-fraction-container-name": "main"}, nil, 2000 * mib},
		{annotations{request.MemoryKey: "1Gi", "gpu-memory": "2000"}, []string{"CUDA_DEVICE_MEMORY_LIMIT=2g"}, gib},
	} {
		p, _ := w.container(node, rig.Workload{Annotations: c.pod, Env: c.env, GPUs: []int{0}})
		w.holds(p, c.limit)
		p.Exit()
	}
	p, c := w.container(node, rig.Workload{GPUs: []int{0, 1}, Env: []string{"CUDA_DEVICE_MEMORY_LIMIT_0=1024m", "CUDA_DEVICE_MEMORY_LIMIT_1=3000m", "CUDA_DEVICE_SM_LIMIT=30"}})
	equal(w, "bytes on each GPU", [2]uint64{fillCard(p, 0), fillCard(p, 1)}, [2]uint64{gib, 3000 * mib})
	equal(w, "the share", w.usage(c.Region()).GPUs[1].Compute, 300)
	p.Exit()
	w.nothingLeft()

	_, err := w.pod(node, annotations{"gpu-fraction": "0.5"}).Create(rig.Workload{Env: []string{"CUDA_DEVICE_MEMORY_LIMIT=4Gi"}})
	w.ok(err)
	equal(w, "regions of a container with no GPU", len(w.regions()), 0)
	w.notCreated(node, rig.Workload{GPUs: []int{0}, Env: []string{"CUDA_DEVICE_MEMORY_LIMIT=4Gi"}}, `CUDA_DEVICE_MEMORY_LIMIT="4Gi"`, "4g")
}

func TestWithoutCompatOnlyStackingIsRefused(t *testing.T) {
	w := newWorld(t)
	node := w.node(rig.NodeOptions{CDI: true})
	_, err := w.pod(node, annotations{"gpu-fraction": "0.5"}).Create(rig.Workload{GPUs: []int{0}, Env: []string{"CUDA_DEVICE_MEMORY_LIMIT=2g"}})
	w.ok(err)
	equal(w, "regions", len(w.regions()), 0)

	hamis := []string{w.write("a", "") + ":/usr/local/vgpu/libvgpu.so", w.write("b", "") + ":/etc/ld.so.preload"}
	mounted, preloaded, device := limited("1Gi"), limited("1Gi"), byDevice("memory=1Gi")
	mounted.Mounts, preloaded.Env, device.Mounts = hamis, []string{"LD_PRELOAD=/lib/libvgpu.so"}, hamis
	w.notCreated(node, mounted, "do not stack")
	w.notCreated(node, preloaded, "do not stack")
	if _, err = w.pod(node, nil).Run(device); err == nil {
		w.Fatal("a CDI device stacked on HAMi")
	}
	w.contains(err.Error(), "do not stack")
	output, _ := w.run(w.Command(append([]string{"env", "LD_PRELOAD=" + w.File("libvgpu.so")}, w.Fenced("1Gi", "true")...)...))
	w.contains(output, "do not stack")
}

func TestPodmanReadsHAMisVariables(t *testing.T) {
	w := newPodman(t, rig.PodmanOptions{Config: "compat: [hami]\n"})
	p, _ := w.start(gpu0, "--annotation=injection.gpufence.io=file", "--env=CUDA_DEVICE_MEMORY_LIMIT=2048m")
	w.holds(p, 2*gib)
}
