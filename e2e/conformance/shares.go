package main

import (
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/gpufence/gpufence/e2e/probe"
	"github.com/gpufence/gpufence/e2e/rig"
	"github.com/gpufence/gpufence/internal/request"
	"github.com/gpufence/gpufence/internal/size"
)

// spin is the body of a kernel that runs for as many nanoseconds as its argument says.
const spin = ".reg .pred %p;\nmov.u64 %r1, %globaltimer;\nagain:\n" +
	"mov.u64 %r2, %globaltimer;\nsub.u64 %r2, %r2, %r1;\nsetp.lt.u64 %p, %r2, %r0;\n@%p bra again;"

// shareChecks covers the cases of compute shares that make shares does not measure.
func shareChecks() []check {
	return []check{
		{"share-jax", true, paced("jax")},
		{"share-cupy", true, paced("cupy")},
		{"share-in-pod", true, inPod("strict", 30)},
		{"lend-in-pod", true, inPod("lend", 100)},
		{"share-checkpoint", true, checkpointed},
	}
}

// paced checks that a framework's launches are found and timed, and that it still computes correctly.
func paced(name string) func(*session) (string, error) {
	return func(s *session) (string, error) {
		if err := s.needPackage(name); err != nil {
			return "", err
		}
		p, err := s.Spawn(s.Command(s.Path("bin/gpufence"), "run", "--memory", frameworkLimit, "--compute", "30%",
			s.python, s.Path(script), name))
		if err != nil {
			return "", err
		}
		s.processes = append(s.processes, p)
		fence, err := rig.RegionOf(p.PID)
		for range 20 {
			s.expect(p.Ask("compute") == "right", "a wrong result")
		}
		used := s.ledger(fence)
		s.expect(used.GPUTime > 100*time.Microsecond && !used.Untimed && !used.Unsampled,
			"its launches were not measured: %+v", used)
		return fmt.Sprint("GPU time ", used.GPUTime), err
	}
}

// spinFor prepares the launch of a kernel that takes so long.
func spinFor(p *probe.Probe, duration time.Duration) probe.Call {
	kernel := p.Must("cuModuleGetFunction", out, p.Must("cuModuleLoadData", out, probe.PTX("", spin)), "k")
	return p.Launch(kernel, uint64(duration))
}

// checkpointed has another process checkpoint and restore one under a share, as cuda-checkpoint does: first between
// two launches, and then while it waits for its share. It does not synchronise meanwhile, which crashes any process.
func checkpointed(s *session) (string, error) {
	p, err := s.Spawn(s.Command(s.Path("bin/gpufence"), "run", "--memory", "2Gi", "--compute", "30%", s.Probe()))
	if err != nil {
		return "", err
	}
	outside, err := s.Spawn(s.Command(s.Probe()))
	if err != nil {
		return "", err
	}
	s.processes = append(s.processes, p, outside)
	fence, err := rig.RegionOf(p.PID)
	if err != nil {
		return "", err
	}
	outside.Must("cuInit", 0)
	call := func(steps ...string) {
		for _, step := range steps {
			outside.Must("cuCheckpointProcess"+step, p.PID, [8]uint64{})
		}
	}
	p.Use(0)
	buffer := p.Must("cuMemAlloc_v2", out, 64*size.MiB)
	stream := p.Must("cuStreamCreate", out, 1)
	work := []probe.Call{
		p.Fn("cuMemcpyAsync", buffer, buffer+size.MiB, size.MiB, stream), spinFor(p.Probe, 2*time.Millisecond),
	}
	finish := p.Fn("cuCtxSynchronize")
	p.Time(10, work...)
	before := s.ledger(fence)
	for _, isWaiting := range []bool{false, true} {
		var wg sync.WaitGroup
		launch := func() { p.Time(200, work...) }
		if isWaiting {
			wg.Go(launch)
			time.Sleep(400 * time.Millisecond)
		}
		call("Lock", "Checkpoint")
		if !isWaiting {
			wg.Go(launch)
		}
		time.Sleep(300 * time.Millisecond)
		s.expect(s.ledger(fence).Used == 0, "it is charged for memory while it is checkpointed")
		call("Restore", "Unlock")
		wg.Wait()
		p.Do(finish)
	}
	after, _ := s.compare("after the restore", fence, 0, p.PID)
	s.expect(after.Used == before.Used && after.Context == before.Context && !after.Untimed && !after.Unsampled,
		"its ledger was %+v and is %+v", before, after)
	const rounds = 300
	p.Time(rounds/2, work[1], finish) // This uses up what the share has saved.
	took := p.Time(rounds, work[1], finish)
	percent := 100 * rounds * 2 * time.Millisecond.Seconds() / took.Seconds()
	s.expect(math.Abs(percent-30) <= 3, "it should have had 30%%")
	return fmt.Sprintf("ledger %s, of which context %s; GPU time %.1f%%",
		mib(after.Used), mib(after.Context), percent), nil
}

// inPod runs a 30% share in a PID namespace, where the library must know its own PID in the driver's
// readings to tell that it is alone.
func inPod(policy string, want float64) func(*session) (string, error) {
	return func(s *session) (string, error) {
		if err := s.CanRunContainers(); err != nil {
			return "", fmt.Errorf("%w: %w", errSkip, err)
		}
		node, err := s.StartNode(rig.NodeOptions{GPUs: rig.RealGPU(s.card), Config: "computePolicy: " + policy})
		if err != nil {
			return "", err
		}
		p, _, err := node.RunProbe(rig.Workload{
			Annotations: map[string]string{request.ComputeKey: "30%"}, GPUs: []int{0},
			Image: rig.HostImage, Mounts: append(rig.HostMounts(), s.Probe()), Command: []string{s.Probe()},
			Env: libraryPath(), // for the PTX compiler
		})
		if err != nil {
			return "", err
		}
		p.Use(0)
		launch := spinFor(p, 2*time.Millisecond)
		finish := p.Fn("cuCtxSynchronize")
		work := func(duration time.Duration) {
			for start := time.Now(); time.Since(start) < duration && p.Err() == nil; {
				p.Time(20, launch, finish)
			}
		}
		work(4 * time.Second) // By then the library's readings no longer include earlier checks.
		meter, err := s.card.Meter()
		if err != nil {
			return "", err
		}
		work(2 * time.Second)
		percent, err := meter.Busy()
		s.expect(p.Err() == nil, "%v", p.Err())
		s.expect(math.Abs(percent-want) <= 5, "it should have had %.0f%%", want)
		return fmt.Sprintf("GPU time by NVML %.1f%%", percent), err
	}
}
