package main

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/e2e/probe"
	"github.com/gpufence/gpufence/e2e/rig"
	"github.com/gpufence/gpufence/internal/size"
)

// subject is one process under measurement.
type subject struct {
	*rig.Process
	variant variant
	startUp time.Duration
	calls   []probe.Call
}

func startSubject(r *rig.Rig, v variant) (*subject, error) {
	cmd := r.Command(r.Probe())
	cmd.Env = append(cmd.Env, v.env...)
	p, err := r.Spawn(cmd)
	if err != nil {
		return nil, err
	}
	start := time.Now()
	p.Use(0) // loads the driver too
	s := &subject{Process: p, variant: v, startUp: time.Since(start)}
	// All on one core: cores differ in their distance from the GPU.
	var cores unix.CPUSet
	cores.Set(runtime.NumCPU() - 1)
	_ = unix.SchedSetaffinity(p.PID, &cores) // unpinned figures are only noisier
	return s, nil
}

type measure struct {
	name    string
	target  float64
	rounds  int // for each set of processes
	prepare func(*subject)
	once    func(*subject) float64 // nanoseconds
}

func repeated(times int) func(*subject) float64 {
	return func(s *subject) float64 {
		elapsed := s.Time(times, s.calls...)
		s.Must("cuCtxSynchronize")
		return float64(elapsed) / float64(times)
	}
}

func allocAndFree(bytes uint64, live int) func(*subject) {
	return func(s *subject) {
		s.Time(live, s.Fn("cuMemAlloc_v2", probe.Out, bytes))
		s.calls = []probe.Call{s.Fn("cuMemAlloc_v2", probe.Out, bytes), s.Fn("cuMemFree_v2", probe.Stored(0))}
	}
}

func launch(s *subject) {
	kernel := s.Must("cuModuleGetFunction", probe.Out, s.Must("cuModuleLoadData", probe.Out, probe.PTX("", "")), "k")
	s.calls = []probe.Call{s.Launch(kernel, 0)}
	repeated(1000)(s)
}

func spawnTrue(s *subject) {
	const program = "/bin/true"
	var env []uint64
	for _, entry := range s.variant.env {
		env = append(env, s.Put(entry))
	}
	s.calls = []probe.Call{
		s.Fn("posix_spawn", probe.Out, program, 0, 0, [2]uint64{s.Put(program)}, s.Put(append(env, 0))),
		s.Fn("waitpid", probe.Stored(0), 0, 0),
	}
}

var measures = []measure{
	{"init and first context", 1.03, 1, func(*subject) {}, func(s *subject) float64 { return float64(s.startUp) }},
	{"kernel launch", 1.01, 15, launch, repeated(500)},
	{"64 MiB alloc+free", 1.10, 15, allocAndFree(64*size.MiB, 0), repeated(10)},
	{"512 B alloc+free, 1 live", 1.05, 15, allocAndFree(512, 1), repeated(1000)},
	{"512 B alloc+free, 20,000 live", 1.05, 5, allocAndFree(512, 19999), repeated(300)},
	{"start /bin/true", 1.25, 5, spawnTrue, repeated(20)},
}
