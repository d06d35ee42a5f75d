package main

import (
	"cmp"
	"fmt"

	"github.com/gpufence/gpufence/e2e/probe"
	"github.com/gpufence/gpufence/internal/size"
)

const (
	routeLimit = "2Gi"
	piece      = 96 * size.MiB
	out        = probe.Out
)

// A route takes more memory at each step, until the driver reports an error.
type route struct {
	name     string
	step     func(t *taker, n int)
	steps    int  // enough to pass the limit several times over, were there none
	realOnly bool // the simulator does not take memory this way
	graphics bool // no CUDA context
	// unbounded routes may end without an error: they take too little, or spill into host memory.
	unbounded bool
	// status is what the driver makes of a refusal, where that is not out-of-memory.
	status int
}

// taker is a probe that stops at the first call that fails.
type taker struct {
	*probe.Probe
	status   int
	unlisted uint64   // see session.compare
	kept     []uint64 // from the first step to the others
}

func (t *taker) do(call probe.Call) uint64 {
	if t.status != 0 {
		return 0
	}
	result := t.Do(call)
	t.status = result.Status()
	return append(result.Out, 0)[0]
}

func (t *taker) try(name string, args ...any) uint64 { return t.do(t.Fn(name, args...)) }

func (t *taker) kernel(ptx string) uint64 {
	return t.try("cuModuleGetFunction", out, t.try("cuModuleLoadData", out, ptx), "k")
}

func (t *taker) run(ptx string, arg uint64) {
	t.do(t.Launch(t.kernel(ptx), arg))
	t.try("cuCtxSynchronize")
}

// withLimit sets a context limit that is fixed once a kernel has used it, so each step starts anew.
func (t *taker) withLimit(limit, bytes int, ptx string) {
	t.Must("cuDevicePrimaryCtxReset_v2", 0)
	t.Use(0)
	t.try("cuCtxSetLimit", limit, bytes)
	t.run(ptx, t.try("cuMemAlloc_v2", out, 8))
}

type array struct {
	Width, Height, Depth       uint64
	Format, Channels, Flags, _ uint32
}

const (
	floats               = 0x20
	launchOutOfResources = 701
)

var (
	withGlobal = probe.PTX(fmt.Sprintf(".visible .global .align 8 .b8 big[%d];", piece), "st.global.u64 [big], %r0;")
	withMalloc = probe.PTX(".extern .func (.param .b64 p) malloc (.param .b64 n);",
		"{ .param .b64 n; .param .b64 p; st.param.b64 [n], 64; call.uni (p), malloc, (n); ld.param.b64 %r1, [p]; }\nst.global.u64 [%r0], %r1;")
	withPrintf = probe.PTX(".extern .func (.param .b32 n) vprintf (.param .b64 f, .param .b64 a);\n.global .b8 empty[1];",
		"cvta.global.u64 %r1, empty;\n{ .param .b64 f; .param .b64 a; .param .b32 n; st.param.b64 [f], %r1; st.param.b64 [a], 0; call.uni (n), vprintf, (f, a); }")
)

func withLocal(bytes int) string {
	return probe.PTX("", fmt.Sprintf(".local .align 8 .b8 frame[%d];\nld.global.u64 %%r1, [%%r0];\nand.b64 %%r1, %%r1, 504;\nmov.u64 %%r2, frame;\nadd.u64 %%r3, %%r2, %%r1;\n"+
		"st.local.u64 [%%r3], %%r0;\nld.local.u64 %%r4, [frame+%d];\nld.local.u64 %%r5, [frame];\nadd.u64 %%r4, %%r4, %%r5;\nst.global.u64 [%%r0], %%r4;", bytes, bytes-8))
}

var routes = []route{
	{name: "plain", steps: 80, step: func(t *taker, _ int) { t.try("cuMemAlloc_v2", out, piece+12345) }},
	{name: "small", steps: 20000, step: func(t *taker, _ int) { t.try("cuMemAlloc_v2", out, 300*size.KiB) }},
	{name: "pitched", steps: 80, step: func(t *taker, _ int) { t.try("cuMemAllocPitch_v2", out, out, 10001, 10000, 4) }},
	{name: "async", steps: 80, step: func(t *taker, _ int) {
		t.try("cuMemAllocAsync", out, piece, 0)
		t.try("cuStreamSynchronize", 0)
	}},
	{name: "pool", steps: 80, step: func(t *taker, _ int) { t.fromPool(0) }},
	{name: "pool-shareable", steps: 80, step: func(t *taker, _ int) { t.fromPool(probe.ShareByFD) }},
	{name: "vmm", steps: 80, step: func(t *taker, _ int) { t.try("cuMemCreate", out, piece, probe.Pinned(probe.OnDevice, 0), 0) }},
	{name: "vmm-mapped", steps: 80, step: func(t *taker, _ int) {
		if handle := t.try("cuMemCreate", out, piece, probe.Pinned(probe.OnDevice, 0), 0); t.status == 0 {
			t.Map(handle, piece)
			t.Must("cuMemRelease", handle)
		}
	}},
	{name: "vmm-exported", steps: 80, step: func(t *taker, _ int) {
		if t.exportAndRelease(); t.status == 0 {
			t.unlisted += piece
		}
	}},
	{name: "vmm-reimported", steps: 80, step: func(t *taker, _ int) {
		if fd := t.exportAndRelease(); t.status == 0 {
			twin := t.Try("dup", fd).Status()
			t.Must("close", fd)
			t.Map(t.Must("cuMemImportFromShareableHandle", out, twin, probe.ShareByFD), piece)
			t.Must("close", twin)
		}
	}},
	{name: "array", steps: 80, step: func(t *taker, _ int) {
		t.try("cuArrayCreate_v2", out, [3]uint64{5000, 5000, 1<<32 | floats})
	}},
	{name: "array-3d", steps: 80, step: func(t *taker, _ int) {
		t.try("cuArray3DCreate_v2", out, array{Width: 300, Height: 300, Depth: 300, Format: floats, Channels: 1})
	}},
	{name: "array-mipmapped", steps: 80, realOnly: true, step: func(t *taker, _ int) {
		t.try("cuMipmappedArrayCreate", out, array{Width: 4096, Height: 4096, Format: floats, Channels: 1}, 8)
	}},
	{name: "graph-memory", steps: 80, realOnly: true, step: func(t *taker, _ int) {
		graph := t.try("cuGraphCreate", out, 0)
		t.try("cuGraphAddMemAllocNode", out, graph, 0, 0, struct {
			probe.Properties
			_, _, Bytes, _ uint64
		}{Properties: probe.Pinned(probe.OnDevice, 0), Bytes: piece})
		t.launchGraph(graph)
	}},
	{name: "graph-kernels", steps: 3000, realOnly: true, step: (*taker).graphOfKernels},
	{name: "module", steps: 80, realOnly: true, step: func(t *taker, _ int) { t.run(withGlobal, 0) }},
	{name: "library", steps: 80, realOnly: true, step: func(t *taker, _ int) {
		t.try("cuLibraryGetGlobal", out, out, t.try("cuLibraryLoadData", out, withGlobal, 0, 0, 0, 0, 0, 0), "big")
	}},
	{name: "contexts", steps: 40, step: func(t *taker, _ int) { t.try("cuCtxCreate_v2", out, 0, 0) }},
	{name: "green-contexts", steps: 32, realOnly: true, unbounded: true, step: (*taker).greenContext},
	{name: "streams", steps: 2000, realOnly: true, unbounded: true, step: func(t *taker, _ int) {
		t.try("cuEventRecord", t.try("cuEventCreate", out, 0), t.try("cuStreamCreate", out, 1))
	}},
	{name: "stack-limit", steps: 250, step: func(t *taker, n int) { t.try("cuCtxSetLimit", 0, (n+1)*2*size.KiB) }},
	{name: "local-memory", steps: 250, realOnly: true, step: func(t *taker, n int) {
		t.run(withLocal((n+1)*2*size.KiB), t.try("cuMemAlloc_v2", out, 8))
	}},
	{name: "heap-limit", steps: 12, status: launchOutOfResources, realOnly: true, step: func(t *taker, n int) { t.withLimit(2, (n+1)*640*size.MiB, withMalloc) }},
	{name: "printf-limit", steps: 3, realOnly: true, unbounded: true, step: func(t *taker, n int) { t.withLimit(1, (n+1)*640*size.MiB, withPrintf) }},
	{name: "vulkan", steps: 64, realOnly: true, graphics: true, unbounded: true, step: (*taker).vulkan},
	{name: "egl", steps: 64, realOnly: true, graphics: true, unbounded: true, step: (*taker).egl},
}

func (t *taker) fromPool(handleTypes uint32) {
	pool := t.try("cuMemPoolCreate", out, probe.Pinned(probe.OnDevice, handleTypes))
	t.try("cuMemAllocFromPoolAsync", out, piece, pool, 0)
	t.try("cuStreamSynchronize", 0)
}

func (t *taker) exportAndRelease() (fd uint64) {
	handle := t.try("cuMemCreate", out, piece, probe.Pinned(probe.OnDevice, probe.ShareByFD), 0)
	fd = t.try("cuMemExportToShareableHandle", out, handle, probe.ShareByFD, 0)
	t.try("cuMemRelease", handle)
	return fd
}

func (t *taker) launchGraph(graph uint64) {
	t.try("cuGraphLaunch", t.try("cuGraphInstantiateWithFlags", out, graph, 0), 0)
	t.try("cuCtxSynchronize")
}

// Instantiated graphs are small, so the first step takes most of the budget by other means.
func (t *taker) graphOfKernels(n int) {
	if n == 0 {
		stream, kernel := t.Must("cuStreamCreate", out, 1), t.kernel(probe.PTX("", ""))
		t.Must("cuStreamBeginCapture_v2", stream, 0)
		t.Time(1000, t.Fn("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, stream, [1]uint64{t.Put(uint64(0))}, 0))
		t.kept = []uint64{t.Must("cuStreamEndCapture", stream, out)}
		free, _ := t.MemInfo()
		t.Must("cuMemAlloc_v2", out, free-128*size.MiB)
	}
	t.launchGraph(t.kept[0])
}

func (t *taker) greenContext(int) {
	const multiprocessors, defaultStream, nonBlocking = 1, 1, 1
	resource := t.Put([256]byte{})
	t.try("cuDeviceGetDevResource", 0, resource, multiprocessors)
	green := t.try("cuGreenCtxCreate", out, t.try("cuDevResourceGenerateDesc", out, resource, 1), 0, defaultStream)
	t.try("cuGreenCtxStreamCreate", out, green, nonBlocking, 0)
}

func routeChecks() []check {
	checks := make([]check, len(routes))
	for i, r := range routes {
		checks[i] = check{r.name, r.realOnly, r.check}
	}
	return checks
}

func (r route) check(s *session) (string, error) {
	p, fence, err := s.spawn(routeLimit, s.Probe())
	if err != nil {
		return "", err
	}
	endWatch := s.watch(p.PID)
	if !r.graphics {
		p.Use(0)
		s.compare("with a context", fence, 0, p.PID)
	}
	t := &taker{Probe: p.Probe}
	for n := 0; n < r.steps && t.status == 0 && p.Err() == nil; n++ {
		r.step(t, n)
	}
	figures := s.summary(fence, endWatch, t.unlisted, p.PID)
	// A library that has seen the budget may give this error without asking the kernel.
	s.expect(t.status == cmp.Or(r.status, probe.OutOfMemory) || t.status == 0 && r.unbounded, "ended with status %d, not with out-of-memory", t.status)
	return figures, nil
}
