package tests

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/gpufence/gpufence/e2e/probe"
	"github.com/gpufence/gpufence/e2e/rig"
	"github.com/gpufence/gpufence/e2e/sim"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
)

// A simulated kernel of so many blocks takes 10 ms.
const (
	blocks     = 9999
	kernelTime = 10 * time.Millisecond
)

func (w *world) shared(flags ...string) (*rig.Process, region.Region) {
	w.Helper()
	p := w.spawn(w.Command(append(append([]string{w.Path("bin/gpufence"), "run"}, flags...), w.Probe())...))
	fence, err := rig.RegionOf(p.PID)
	w.ok(err)
	p.Use(0)
	return p, fence
}

func kernelArgs(stream uint64) []any { return []any{1, blocks, 1, 1, 1, 1, 1, 0, stream, 0, 0} }

func graphOf(p *probe.Probe, stream uint64, kernels int) uint64 {
	p.Must("cuStreamBeginCapture_v2", stream, 0)
	p.Time(kernels, p.Fn("cuLaunchKernel", kernelArgs(stream)...))
	return p.Must("cuStreamEndCapture", stream, out)
}

// paces checks that eight launches are charged to a GPU. The first few go out before any is timed.
func (w *world) paces(p *probe.Probe, fence region.Region, gpu int, launch probe.Call) {
	w.Helper()
	before := w.usage(fence).GPUs[gpu].GPUTime
	p.Time(8, launch, p.Fn("cuCtxSynchronize"))
	if charged := w.usage(fence).GPUs[gpu].GPUTime - before; charged < 3*kernelTime {
		w.Errorf("%s: charged %v for 8 launches of %v", launch.Name, charged, kernelTime)
	}
}

// waysToFind returns the ways in which a program gets the address of a driver function.
func (w *world) waysToFind(name string) map[string]func(*probe.Probe) uint64 {
	const perThread = 2
	return map[string]func(*probe.Probe) uint64{
		"dlsym":            func(p *probe.Probe) uint64 { return p.Lookup(sim.CUDA, name) },
		"cuGetProcAddress": func(p *probe.Probe) uint64 { return p.Must("cuGetProcAddress", name, out, 11080, 0) },
		"per thread": func(p *probe.Probe) uint64 {
			return p.Must("cuGetProcAddress_v2", name, out, 13000, perThread, 0)
		},
		"linking": func(p *probe.Probe) uint64 { // the export, which is what the loader binds
			library := p.Try("dlopen", w.Path("bin/libgpufence.so"), rtldNow).Value
			known := p.Try("dlvsym", library, "__asan_default_options", "GPUFENCE_1").Value
			return known + w.exportOffset(name) - w.exportOffset("__asan_default_options")
		},
	}
}

// launchForms gives the arguments with which each function launches kernelTime of work.
var launchForms = map[string]func(*probe.Probe) []any{
	"cuLaunchKernel":            func(*probe.Probe) []any { return kernelArgs(0) },
	"cuLaunchCooperativeKernel": func(*probe.Probe) []any { return kernelArgs(0) },
	"cuLaunchKernelEx":          func(*probe.Probe) []any { return []any{[14]uint32{blocks, 1, 1, 1, 1, 1}, 1, 0, 0} },
	"cuLaunch":                  func(*probe.Probe) []any { return []any{blocks} },
	"cuLaunchGrid":              func(*probe.Probe) []any { return []any{1, blocks, 1} },
	"cuLaunchGridAsync":         func(*probe.Probe) []any { return []any{1, blocks, 1, 0} },
	"cuLaunchCooperativeKernelMultiDevice": func(*probe.Probe) []any {
		return []any{[14]uint32{1, 0, blocks, 1, 1, 1, 1, 1}, 1, 0}
	},
	"cuGraphLaunch": func(p *probe.Probe) []any { return []any{graphOf(p, p.Must("cuStreamCreate", out, 1), 1), 0} },
}

// The simulator copies so many bytes in kernelTime.
const copied = 100 * uint64(kernelTime)

// copyForms is launchForms for copies and memsets, by the names that cuGetProcAddress takes.
func copyForms(buffer uint64) map[string][]any {
	const onGPU, unified, rows = 2, 4, 1000
	copy2D := [16]uint64{2: onGPU, 9: unified, 11: buffer, 14: copied / rows, 15: rows}
	copy3D := [25]uint64{4: unified, 6: buffer, 15: onGPU, 22: copied / rows / 2, 23: rows, 24: 2}
	forms := map[string][]any{
		"cuMemcpy": {buffer, buffer, copied}, "cuMemcpyAsync": {buffer, buffer, copied, 0},
		"cuMemcpyDtoD": {buffer, buffer, copied}, "cuMemcpyDtoDAsync": {buffer, buffer, copied, 0},
		"cuMemcpyDtoA": {0, 0, 0, copied}, "cuMemcpyAtoD": {0, 0, 0, copied}, "cuMemcpyAtoA": {0, 0, 0, 0, copied},
		"cuMemcpy2D": {copy2D}, "cuMemcpy2DUnaligned": {copy2D}, "cuMemcpy2DAsync": {copy2D, 0},
		"cuMemcpy3D": {copy3D}, "cuMemcpy3DAsync": {copy3D, 0},
	}
	for _, bits := range []uint64{8, 16, 32} {
		count := copied * 8 / bits
		for _, suffix := range []string{"", "Async"} {
			forms[fmt.Sprint("cuMemsetD", bits, suffix)] = []any{0, 0, count, 0}
			forms[fmt.Sprint("cuMemsetD2D", bits, suffix)] = []any{0, 0, 0, count / rows, rows, 0}
		}
	}
	return forms
}

func TestEveryCopyAndMemsetOnTheGPUIsCharged(t *testing.T) {
	w := newWorld(t)
	p, fence := w.shared("--compute", "100%")
	for name, args := range copyForms(p.Must("cuMemAlloc_v2", out, mib)) {
		for _, flags := range []int{1, 2} { // for the legacy stream, and for the thread's own
			w.paces(p.Probe, fence, 0, p.At(name, p.Must("cuGetProcAddress", name, out, 12000, flags), args...))
		}
	}
}

func TestTransfersToAndFromTheHostAreFree(t *testing.T) {
	w := newWorld(t)
	p, fence := w.shared("--compute", "1%")
	const onHost, onGPU = 1, 2
	device := p.Must("cuMemAlloc_v2", out, mib)
	host := p.Put(uint64(0))
	for _, transfer := range []probe.Call{
		p.Fn("cuMemcpyAsync", device, host, 8, 0),
		p.Fn("cuMemcpy", host, device, 8),
		p.Fn("cuMemcpy2DAsync_v2", [16]uint64{2: onHost, 9: onGPU, 14: 8, 15: 1}, 0),
		p.Fn("cuMemcpy3D_v2", [25]uint64{4: onGPU, 15: onHost, 22: 8, 23: 1, 24: 1}),
	} {
		p.Time(20, transfer)
	}
	equal(w, "GPU time", w.usage(fence).GPUs[0].GPUTime, 0)
}

func TestEveryFormOfLaunchIsPacedHoweverItWasFound(t *testing.T) {
	const launches = 16
	for name, args := range launchForms {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			for way, find := range w.waysToFind(name) {
				p, fence := w.shared("--compute", "10%")
				launch := p.At(name, find(p.Probe), args(p.Probe)...)
				p.Time(launches, launch, p.Fn("cuCtxSynchronize"))
				// A busy machine makes some timings too short, but not half of them.
				used := w.usage(fence).GPUs[0]
				if used.Throttled < 100*time.Millisecond || used.GPUTime < launches/2*kernelTime {
					t.Errorf("by %s: %d launches of %v were charged %v and waited %v",
						way, launches, kernelTime, used.GPUTime, used.Throttled)
				}
			}
		})
	}
}

func TestALaunchIsChargedToItsStreamsGPU(t *testing.T) {
	w := newWorld(t, sim.GPU{}, sim.GPU{})
	p, fence := w.shared("--compute", "90%")
	onFirst := p.Must("cuStreamCreate", out, 1)
	p.Use(1)
	w.paces(p.Probe, fence, 1, p.Fn("cuLaunchKernel", kernelArgs(0)...))
	equal(w, "the first GPU's time", w.usage(fence).GPUs[0].GPUTime, 0)
	second := w.usage(fence).GPUs[1].GPUTime
	w.paces(p.Probe, fence, 0, p.Fn("cuLaunchKernel", kernelArgs(onFirst)...))
	equal(w, "the second GPU's time", w.usage(fence).GPUs[1].GPUTime, second)
}

func TestCapturedLaunchesCostNothingAndTheCaptureStaysValid(t *testing.T) {
	w := newWorld(t)
	p, fence := w.shared("--compute", "90%")
	captured, other := p.Must("cuStreamCreate", out, 1), p.Must("cuStreamCreate", out, 1)
	w.paces(p.Probe, fence, 0, p.Fn("cuLaunchKernel", kernelArgs(captured)...))
	before := w.usage(fence).GPUs[0].GPUTime
	equal(w, "nodes", p.Must("cuGraphGetNodes", graphOf(p.Probe, captured, 100), 0, out), 100)
	equal(w, "GPU time", w.usage(fence).GPUs[0].GPUTime, before)

	p.Must("cuStreamBeginCapture_v2", captured, 0)
	w.paces(p.Probe, fence, 0, p.Fn("cuLaunchKernel", kernelArgs(other)...))
	p.Must("cuStreamEndCapture", captured, out)
	equal(w, "the thread's capture mode", p.Must("cuThreadExchangeStreamCaptureMode", out), 0)
}

func TestACaptureIntoAGraphCostsNothing(t *testing.T) {
	w := newWorld(t)
	p, fence := w.shared("--compute", "90%")
	stream := p.Must("cuStreamCreate", out, 1)
	launch := p.Fn("cuLaunchKernel", kernelArgs(stream)...)
	w.paces(p.Probe, fence, 0, launch)
	before := w.usage(fence).GPUs[0].GPUTime
	p.Must("cuStreamBeginCaptureToGraph", stream, 0, 0, 0, 0, 0)
	p.Time(100, launch)
	equal(w, "nodes", p.Must("cuGraphGetNodes", p.Must("cuStreamEndCapture", stream, out), 0, out), 100)
	equal(w, "GPU time", w.usage(fence).GPUs[0].GPUTime, before)
}

// The simulator aborts when it is handed an event of a context that has ended.
func TestTimingsThatAreUnderWayEndWithTheirContext(t *testing.T) {
	for name, flags := range map[string]string{"by ID": "", "by generation": "-DcuCtxGetId=noID"} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			if flags != "" {
				w.rebuildDriver(flags)
			}
			p, fence := w.shared("--compute", "90%")
			launch := p.Fn("cuLaunchKernel", kernelArgs(0)...)
			p.Time(3, launch)
			p.Must("cuDevicePrimaryCtxReset_v2", 0)
			equal(w, "a launch with no context", p.Do(launch).Status(), 709)
			p.Use(0)
			w.paces(p.Probe, fence, 0, launch)
			p.Finish()
			equal(w, "exit status", p.Job.Cmd.ProcessState.ExitCode(), 0)
		})
	}
}

func TestAShareStartsNoThreadAndAChildInheritsNothing(t *testing.T) {
	w := newWorld(t)
	p, fence := w.shared("--compute", "90%")
	launch := p.Fn("cuLaunchKernel", kernelArgs(0)...)
	w.paces(p.Probe, fence, 0, launch)
	before := w.usage(fence).GPUs[0].GPUTime
	child := w.watch(p.Fork())
	equal(w, "the child's launch", child.Do(launch).Status(), 3)
	equal(w, "GPU time", w.usage(fence).GPUs[0].GPUTime, before)
	for _, pid := range []int{p.PID, child.PID} {
		threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		w.ok(err)
		equal(w, "threads", len(threads), 1)
	}
}

func TestPacingUnderSanitizers(t *testing.T) {
	w := newWorld(t)
	w.needCompiler("gcc", "-fsanitize=address,undefined")
	w.make("build/asan/probe", "build/asan/libgpufence.so")
	limits := []region.Limit{{GPU: sim.UUID(0), Memory: gib, Compute: 500}}
	fence, err := w.CreateRegion("test", limits, region.Policy{Lend: true})
	w.ok(err)
	cmd := w.Inside(fence, w.Path("build/asan/probe"))
	cmd.Env = append(cmd.Env, "LD_PRELOAD="+w.Path("build/asan/libgpufence.so"))
	cmd.Env = append(cmd.Env, "ASAN_OPTIONS=verify_asan_link_order=0")
	p := w.spawn(cmd)
	p.Use(0)
	// This build does not interpose dlsym.
	launch := p.At("cuLaunchKernel", p.Lookup("-", "cuLaunchKernel"), kernelArgs(0)...)
	p.Time(50, launch)
	w.paces(p.Probe, fence, 0, launch)
}

func TestMilligpuSetsBothHalves(t *testing.T) {
	w := newWorld(t)
	_, fence := w.shared("--milligpu", "250")
	want := region.Limit{GPU: sim.UUID(0), Memory: (16*gib-sim.Reserved)/4 - 32*mib, Compute: 250}
	equal(w, "limit", w.usage(fence).GPUs[0].Limit, want)
	p, _ := w.shared("--compute", "12.5%")
	_, total := p.MemInfo()
	equal(w, "the card's size under a share alone", total, 16*gib-sim.Reserved)
	const script = "echo $GPUFENCE_COMPUTE_LIMIT ${GPUFENCE_MEMORY_LIMIT-unset}"
	environment := w.output(w.Path("bin/gpufence"), "run", "--compute", "12.5%", "sh", "-c", script)
	equal(w, "environment", environment, "12.5% unset\n")
	output, status := w.run(w.Command(w.Path("bin/gpufence"), "run", "--compute", "0.3", "true"))
	equal(w, "status", status, 125)
	w.contains(output, `--compute="0.3"`, "write 30%")
}

func TestAPodsShareIsPaced(t *testing.T) {
	w := newWorld(t)
	w.need(w.CanRunContainers())
	node, err := w.StartNode(rig.NodeOptions{GPUs: rig.SimulatedGPUs(w.sim.Dir, 1)})
	w.ok(err)
	annotations := map[string]string{request.MilligpuKey: "250", request.ComputeKey: "5%"}
	p, container, err := node.RunProbe(rig.Workload{Annotations: annotations, GPUs: []int{0}})
	w.ok(err)
	w.watch(p).Use(0)
	w.paces(p, container.Region(), 0, p.Fn("cuLaunchKernel", kernelArgs(0)...))
	used := w.usage(container.Region()).GPUs[0]
	equal(w, "the share, and it waited", fmt.Sprint(used.Compute, used.Throttled > 0), "50 true")
}
