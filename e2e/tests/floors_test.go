package tests

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/gpufence/gpufence/e2e/sim"
	"github.com/gpufence/gpufence/internal/region"
)

// These tests are about fences in company. Like those of pacing_test.go, they run on the virtual clock.

// More steps, as testdata/load.c reads them.
const (
	varyingGraph   = "v2500 1 0"
	varyingKernels = "v400 12 0"
	copies         = "c500 10 0"
	fourStreams    = "o600 32 0"
	withGaps       = "60 100 300" // The GPU is idle for a twentieth of the time.
	hostBound      = "h8 200 100"
	manyKinds      = "k1000 100000 0"
	shortGraph     = "g1000 1 30" // It gives up half of each time slice.
	longGraph      = "g3000 1 30" // It needs a second slice.
	hugeKernel     = "20000 1 0"
	oneToken       = "150 30 250"
	training       = "100 500 1000"
	fineTuning     = "k40 1000 0 h6 200 0 k12 1000 0 h6 200 100" // It keeps a GPU 89% busy.
)

// occupant is a fence and what its processes do.
type occupant struct {
	percent   uint64 // 0 for no share
	step      string
	processes int
}

func (t occupant) String() string {
	return fmt.Sprintf("%d×(%s) at %d", t.processes, t.step, t.percent)
}

// company runs occupants side by side, and returns the processes of each.
func company(t *testing.T, machine sim.Machine, policy region.Policy, occupants ...occupant) (*virtualWorld, [][]load) {
	t.Helper()
	for _, occupant := range occupants {
		machine.VirtualClock += occupant.processes
	}
	w := newVirtualWorld(t, machine)
	all := make([][]load, len(occupants))
	for i, occupant := range occupants {
		fence := w.fence(occupant.percent, policy)
		for range occupant.processes {
			all[i] = append(all[i], w.load(fence, occupant.step, 0, brief))
		}
	}
	return w, all
}

// targetOf is from nine tenths of a share less one point, to four points over it.
func targetOf(percent float64) (least, most float64) { return 0.9*percent - 1, percent + 4 }

func (w *virtualWorld) getsItsFloor(percent float64, from, to time.Duration, loads ...load) {
	w.Helper()
	least, most := targetOf(percent)
	w.getsBetween(least, most, from, to, loads...)
}

func eachGetsItsFloor(t *testing.T, machine sim.Machine, occupants ...occupant) {
	t.Helper()
	w, all := company(t, machine, region.Policy{}, occupants...)
	left := 100.0
	for i, occupant := range occupants {
		left -= float64(occupant.percent)
		if occupant.percent != 0 {
			w.getsItsFloor(float64(occupant.percent), warm, brief, all[i]...)
		} else {
			w.getsBetween(left*0.7, left+4, warm, brief, all[i]...)
		}
	}
}

func TestEachFenceInCompanyGetsItsFloor(t *testing.T) {
	t.Parallel()
	for _, occupants := range [][]occupant{
		{{70, withGaps, 1}, {30, largeKernels, 1}},
		{{30, varyingKernels, 1}, {70, withGaps, 1}},
		{{30, varyingGraph, 1}, {70, largeKernels, 1}},
		{{70, varyingGraph, 1}, {30, oneGraph, 1}},
		{{20, copies, 1}, {80, withGaps, 1}},
		{{70, withGaps, 1}, {30, largeKernels, 4}},
		{{70, withGaps, 1}, {0, largeKernels, 4}},
		{{70, oneGraph, 1}, {0, deepQueue, 4}},
		{{70, hugeKernel, 1}, {0, hugeKernel, 2}},
		{{40, fourStreams, 1}, {30, largeKernels, 1}},
		{{20, manyKinds, 1}, {40, largeKernels, 1}},
		{{20, smallKernels, 1}, {30, varyingGraph, 1}, {50, largeKernels, 1}},
		{{25, largeKernels, 1}, {25, oneGraph, 1}, {25, withGaps, 1}, {25, deepQueue, 1}},
		{{70, varyingGraph, 1}, {0, largeKernels, 1}},
		{{30, shortGraph, 1}, {70, largeKernels, 3}},
		{{30, oneGraph, 1}, {70, deepQueue, 3}},
		{{50, varyingKernels, 1}, {50, oneToken, 3}},
		{{20, oneToken, 1}, {30, oneToken, 3}, {50, longGraph, 1}},
		{{20, hugeKernel, 1}, {30, longGraph, 1}, {50, varyingKernels, 1}},
	} {
		t.Run(fmt.Sprint(occupants), func(t *testing.T) { eachGetsItsFloor(t, sim.Machine{}, occupants...) })
	}
}

// The neighbour's processes wait for their work for longer than they said, so some timings beside them seem clean.
func TestATimingThatOnlySeemedCleanIsForgotten(t *testing.T) {
	w, all := company(t, sim.Machine{}, region.Policy{}, occupant{20, oneGraph, 1}, occupant{80, training, 3})
	w.getsBetween(16, 24, warm, brief, all[0]...)
	w.getsItsFloor(80, warm, brief, all[1]...)
}

// Its dear launches take about as long as a cheap one and a neighbour's turn together.
func TestAGraphThatIsSometimesDearIsNotTakenToBeInterrupted(t *testing.T) {
	t.Parallel()
	for _, neighbour := range []string{"1000 1 50000", "500 1 1500"} {
		for _, step := range []string{"g150 4 30 g3000 1 30", "g150 9 30 g3000 1 30"} {
			t.Run(step+"/"+neighbour, func(t *testing.T) {
				w, all := company(t, sim.Machine{}, region.Policy{}, occupant{20, step, 1}, occupant{30, neighbour, 1})
				w.getsItsFloor(20, warm, brief, all[0]...)
			})
		}
	}
}

// The neighbour's turns are real, and longer than the work that it publishes.
func TestAGraphDoesNotPayForTheBriefTurnsOfALightNeighbour(t *testing.T) {
	t.Parallel()
	for _, neighbour := range []string{"h3 50 2000", "500 1 1500"} {
		t.Run(neighbour, func(t *testing.T) {
			w, all := company(t, sim.Machine{}, region.Policy{}, occupant{30, shortGraph, 1}, occupant{0, neighbour, 1})
			w.gets(30, 2, warm, brief, all[0]...)
		})
	}
}

// The first neighbour's figures stop counting after 30 s, which must not look like work that nobody has published.
func TestANeighbourThatHasLongBeenIdleChangesNothing(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 3})
	w.load(w.fence(0, region.Policy{}), largeKernels, 0, 400*ms)
	w.load(w.fence(20, region.Policy{}), largeKernels, 20*second, 36*second)
	w.getsItsFloor(70, 30*second, 36*second, w.load(w.fence(70, region.Policy{}), varyingGraph, 20*second, 36*second))
}

// A busy neighbour does have turns, so a timing can be explained in two ways. docs/compute.md lists this limit.
func TestBesideABusyNeighbourAGraphThatIsSometimesDearIsChargedRoughly(t *testing.T) {
	t.Parallel()
	for _, neighbour := range []string{largeKernels, "1250 4 15000"} {
		for _, cheap := range []int{4, 6, 19} {
			t.Run(fmt.Sprint(cheap, "/", neighbour), func(t *testing.T) {
				w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
				w.load(w.fence(0, region.Policy{}), neighbour, 0, end)
				step := strings.Repeat("g150 1 30 ", cheap) + "g2700 1 30"
				w.getsBetween(17, 34, warm, end, w.load(w.fence(20, region.Policy{}), step, 0, end))
			})
		}
	}
}

// The library takes a slice to be 2 ms long, and may not know its own PID.
func TestFloorsHoldOnOtherDrivers(t *testing.T) {
	t.Parallel()
	many := []occupant{{70, withGaps, 1}, {0, largeKernels, 4}}
	varying := []occupant{{30, varyingGraph, 1}, {70, largeKernels, 1}}
	hostPIDs := sim.Machine{Driver: "550.54.14", HostPIDs: true}
	for name, c := range map[string]struct {
		machine   sim.Machine
		occupants []occupant
	}{
		"short slices, many processes":  {sim.Machine{TimeSlice: 1500 * time.Microsecond}, many},
		"short slices, a varying graph": {sim.Machine{TimeSlice: 1500 * time.Microsecond}, varying},
		"long slices, many processes":   {sim.Machine{TimeSlice: 4 * ms}, many},
		"host PIDs, many processes":     {hostPIDs, many},
		"host PIDs, a varying graph":    {hostPIDs, varying},
	} {
		t.Run(name, func(t *testing.T) { eachGetsItsFloor(t, c.machine, c.occupants...) })
	}
}

// docs/compute.md lists this among the limits: such a launch has no usual timing to be recognised by.
func TestWithSlicesTwiceAsLongAVaryingGraphIsUndercharged(t *testing.T) {
	w, all := company(t, sim.Machine{TimeSlice: 4 * ms}, region.Policy{},
		occupant{30, varyingGraph, 1}, occupant{70, largeKernels, 1})
	w.getsBetween(26, 40, warm, brief, all[0]...)
	w.getsBetween(54, 74, warm, brief, all[1]...)
}

func TestSharesOverTheWholeAreScaledDownAlike(t *testing.T) {
	w, all := company(t, sim.Machine{}, region.Policy{}, occupant{100, largeKernels, 1}, occupant{50, largeKernels, 3})
	w.getsItsFloor(100.0*2/3, warm, brief, all[0]...)
	w.getsItsFloor(100.0/3, warm, brief, all[1]...)
	w.contains(w.output(w.Path("bin/gpufence"), "explain", "fence1"), "Owed      66.6%, because the shares at work")
}

func TestIdleTimeIsLentInProportionAndTheGPUIsFull(t *testing.T) {
	w, all := company(t, sim.Machine{}, region.Policy{Lend: true},
		occupant{10, largeKernels, 3}, occupant{30, largeKernels, 1})
	w.gets(24, 2, warm, brief, all[0]...)
	w.gets(71, 3, warm, brief, all[1]...)
}

// It reaches its cap without the pauses between its kernels being kept free.
func TestTheGapsOfANeighbourAtItsCapAreLent(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
	borrower := w.load(w.fence(20, region.Policy{Lend: true}), largeKernels, 0, brief)
	w.gets(10, 1, warm, brief, w.load(w.fence(10, region.Policy{}), hostBound, 0, brief))
	w.getsBetween(70, 90, warm, brief, borrower)
}

// The neighbour rests with work queued, which ends sooner than it expected because the borrower yields.
func TestTheRestsOfANeighbourAtItsCapAreLent(t *testing.T) {
	for _, step := range []string{training, largeKernels} {
		t.Run(step, func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
			borrower := w.load(w.fence(20, region.Policy{Lend: true}), largeKernels, 0, brief)
			w.gets(30, 1, warm, brief, w.load(w.fence(30, region.Policy{}), step, 0, brief))
			w.getsBetween(63, 70, warm, brief, borrower)
		})
	}
}

// Such a neighbour always has work and never reaches its share.
func TestAHostBoundNeighbourLeavesTheRestOfTheGPU(t *testing.T) {
	w, all := company(t, sim.Machine{}, region.Policy{}, occupant{40, hostBound, 1}, occupant{0, largeKernels, 1})
	w.getsBetween(17, 30, warm, brief, all[0]...)
	w.getsBetween(42, 80, warm, brief, all[1]...)
}

func TestHostBoundLoadsDoNotWaitForEachOther(t *testing.T) {
	w, all := company(t, sim.Machine{}, region.Policy{}, occupant{50, hostBound, 1}, occupant{50, hostBound, 1})
	for _, loads := range all {
		loads[0].result()
		used := w.usage(loads[0].fence).GPUs[0]
		equal(w.world, "the time that it waited, and whether it was charged",
			fmt.Sprint(used.Throttled+used.Yielded, used.GPUTime > second/2), "0s true")
	}
}

// Were the workers to launch together, they would then all wait together.
func TestWorkersThatStartTogetherGetTheirShare(t *testing.T) {
	t.Parallel()
	for _, step := range []string{"5000 4 0", "20000 4 0", "26000 4 0"} {
		t.Run(step, func(t *testing.T) {
			w, all := company(t, sim.Machine{}, region.Policy{}, occupant{30, step, 8})
			w.gets(30, 2, 0, warm, all[0]...)
			// Each worker makes two launches before it knows their cost, and the fence then waits those off.
			for from := time.Duration(0); from+400*ms <= brief; from += 200 * ms {
				w.getsBetween(5, 100, from, from+400*ms, all[0]...)
			}
			for from := warm; from+warm <= brief; from += 200 * ms {
				w.gets(30, 5, from, from+warm, all[0]...)
			}
			w.gets(30, 2, warm, brief, all[0]...)
		})
	}
}

func TestWorkersThatStartOneJustAfterAnotherGetTheirShare(t *testing.T) {
	t.Parallel()
	for _, apart := range []time.Duration{30 * time.Microsecond, ms} {
		t.Run(apart.String(), func(t *testing.T) {
			const workers = 8
			w := newVirtualWorld(t, sim.Machine{VirtualClock: workers})
			fence := w.fence(30, region.Policy{})
			var all []load
			for i := range time.Duration(workers) {
				all = append(all, w.load(fence, "20000 4 0", i*apart, 3*second))
			}
			w.gets(30, 2, 0, warm, all...)
		})
	}
}

func (w *virtualWorld) setAt(instant time.Duration, fence region.Region, percent uint64, isHigh bool) {
	limits := limitsOf(percent)
	limits[0].Priority = isHigh
	w.sim.At(instant, func() {
		if err := fence.SetLimits(limits); err != nil {
			w.Error(err)
		}
	})
}

func TestAChangedShareHoldsWithin200ms(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		from, to uint64
		step     string
	}{
		{0, 30, largeKernels}, {90, 10, largeKernels}, {10, 90, largeKernels}, {1, 90, "50000 1 0"}, {30, 0, oneGraph},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
			fence := w.fence(c.from, region.Policy{})
			w.setAt(warm, fence, c.to, false)
			want := float64(c.to)
			if c.to == 0 {
				want = 100
			}
			w.gets(want, 5, warm+200*ms, warm+600*ms, w.load(fence, c.step, 0, 3*second))
		})
	}
}

// The readings then hold work from before the share, which must not be taken for an error in the estimates.
func TestAFirstShareIsAccurateForALoadOfManySmallKernels(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
	fence := w.fence(0, region.Policy{})
	w.setAt(warm, fence, 70, false)
	w.gets(70, 2, warm+400*ms, brief, w.load(fence, fineTuning, 0, brief))
}

// The simulated queue takes 1.5 s to run. The fence neither pays for that time nor saves up its share in it.
func TestAShareHoldsAsSoonAsTheQueuedWorkHasRun(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ earlier, percent uint64 }{{0, 30}, {0, 70}, {50, 30}, {50, 70}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
			fence := w.fence(c.earlier, region.Policy{})
			w.setAt(second, fence, 0, false)
			w.setAt(warm, fence, c.percent, false)
			l := w.load(fence, deepQueue, 0, end)
			for from := warm + 1600*ms; from+400*ms <= end; from += 400 * ms {
				w.gets(float64(c.percent), 2, from, from+400*ms, l)
			}
		})
	}
}

// The readings scale the estimates of the first load down, and that must end with its share.
func TestAShareThatComesBackHoldsForAnotherKindOfLoad(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
	fence := w.fence(10, region.Policy{})
	w.load(fence, fourStreams, 0, warm)
	w.setAt(warm, fence, 0, false)
	w.setAt(3*second, fence, 70, false)
	w.gets(70, 2, 3200*ms, 4*second, w.load(fence, largeKernels, warm+400*ms, brief))
}

func TestALoadWithinItsNewShareDoesNotWait(t *testing.T) {
	for _, from := range []uint64{0, 90} {
		t.Run(fmt.Sprint(from), func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
			fence := w.fence(from, region.Policy{})
			w.setAt(warm, fence, 50, false)
			w.load(fence, hostBound, 0, brief).result()
			used := w.usage(fence).GPUs[0]
			equal(w.world, "the time that it waited, and whether it was charged",
				fmt.Sprint(used.Throttled, used.GPUTime > second/2), "0s true")
		})
	}
}

func TestAShareThatComesBackDoesNotPayForTheTimeWithoutOne(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
	fence := w.fence(30, region.Policy{})
	w.setAt(warm, fence, 0, false)
	w.setAt(brief, fence, 30, false)
	w.gets(30, 2, brief+200*ms, end, w.load(fence, largeKernels, 0, end))
}

// The first reading after each return holds some work from the time without a share, and those parts must not add up.
func TestAShareThatComesBackOftenIsStillAccurate(t *testing.T) {
	t.Parallel()
	for _, step := range []string{oneGraph, smallKernels} {
		for _, phase := range []time.Duration{20 * ms, 100 * ms, 180 * ms} {
			t.Run(fmt.Sprint(step, "/", phase), func(t *testing.T) {
				const cycle, cycles = 3 * second, 4
				w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
				fence := w.fence(0, region.Policy{})
				for at := time.Duration(0); at < cycles*cycle; at += cycle {
					w.setAt(at, fence, 0, false)
					w.setAt(at+400*ms+phase, fence, 70, false)
				}
				l := w.load(fence, step, 0, cycles*cycle)
				for at := time.Duration(0); at < cycles*cycle; at += cycle {
					w.gets(70, 2, at+800*ms, at+cycle, l)
				}
			})
		}
	}
}

func TestAFirstShareMakesRunningNeighboursYield(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 3})
	fence := w.fence(0, region.Policy{})
	neighbour := w.fence(0, region.Policy{})
	w.setAt(warm, fence, 70, false)
	w.load(neighbour, largeKernels, 0, brief)
	w.load(neighbour, largeKernels, 0, brief)
	l := w.load(fence, largeKernels, 0, brief)
	w.gets(31, 2, 0, warm, l)
	w.getsItsFloor(70, warm+200*ms, warm+600*ms, l)

	gpufence := w.Path("bin/gpufence")
	table := w.output(gpufence, "ps")
	w.hasLine(table, `fence1 .* 70% +\S+ +0 +\S+ +70% +-`)
	w.hasLine(table, `fence2 .* - +fence1`)
	w.hasLine(w.output(gpufence, "explain", "fence2"), `  Yielded +\d\.\ds to neighbours .*, last to fence1 \(fence1\)`)
	status, _ := w.run(w.Inside(neighbour, gpufence, "status"))
	w.hasLine(status, `  Yielded +\d\.\ds, to neighbours .*`)
}

func TestAServiceWithPriorityGoesFirst(t *testing.T) {
	t.Parallel()
	const batch = "100 50 0"
	for name, c := range map[string]struct {
		step          string
		jobs          int
		alone, excess time.Duration
		busy          float64 // the part of the time in which the service has a request
	}{
		"a graph beside one job":    {"g1500 1 15000", 1, 16500 * time.Microsecond, 900 * time.Microsecond, 9},
		"a graph beside three jobs": {"g1500 1 15000", 3, 16500 * time.Microsecond, 900 * time.Microsecond, 9},
		"eager decoding":            {"h8 200 100 h8 200 100 h8 200 50000", 1, 67 * ms, 2 * ms, 25},
	} {
		t.Run(name, func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 1 + c.jobs})
			fence := w.fence(40, region.Policy{})
			w.setAt(0, fence, 40, true)
			var jobs []load
			for range c.jobs {
				jobs = append(jobs, w.load(w.fence(0, region.Policy{}), batch, 0, 2*second))
			}
			w.load(fence, c.step, 0, 2*second).stallsAtMost(c.alone + c.excess)
			w.getsBetween(0.85*(100-c.busy), 100, second, 2*second, jobs...)
			for _, job := range jobs {
				w.getsBetween(0.4*(100-c.busy)/float64(c.jobs), 100, 0, 2*second, job)
			}
		})
	}
}

// The first request waits for the job's queue. The second follows at once, and must not wait for the job again.
func TestAJobDoesNotGetInBetweenTwoRequests(t *testing.T) {
	const alone, queueAndSwitching = 21640 * time.Microsecond, 700 * time.Microsecond
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
	fence := w.fence(40, region.Policy{})
	w.setAt(0, fence, 40, true)
	w.load(w.fence(0, region.Policy{}), "100 50 0", 0, warm)
	w.load(fence, "g800 1 40 g800 1 20000", 0, warm).stallsAtMost(alone + queueAndSwitching)
}

// Such jobs never fill their short queues, so they have no reason to take turns.
func TestBesideAServiceHostBoundJobsDoNotTakeTurns(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 3})
	fence := w.fence(40, region.Policy{})
	w.setAt(0, fence, 40, true)
	w.load(fence, "g1500 1 500000", 0, warm)
	const decoding = "h3 50 2000"
	first := w.load(w.fence(0, region.Policy{}), decoding, 0, warm)
	for _, job := range []load{first, w.load(w.fence(0, region.Policy{}), decoding, 0, warm)} {
		job.result()
		if yielded := w.usage(job.fence).GPUs[0].Yielded; yielded > 20*ms {
			t.Errorf("beside four requests, a job yielded for %v", yielded)
		}
	}
}

func TestPriorityBreaksNoFloor(t *testing.T) {
	t.Parallel()
	// The time between a service's kernels counts against its share, since its neighbours yield then too.
	for step, least := range map[string]float64{largeKernels: 17, hostBound: 4} {
		t.Run(step, func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
			fence := w.fence(20, region.Policy{})
			w.setAt(0, fence, 20, true)
			service := w.load(fence, step, 0, end)
			w.getsItsFloor(80, warm, end, w.load(w.fence(80, region.Policy{}), largeKernels, 0, end))
			w.getsBetween(least, 24, warm, end, service)
		})
	}
}

func TestANeighbourThatStopsInMidWorkDelaysOthersOnce(t *testing.T) {
	t.Parallel()
	for name, isKilled := range map[string]bool{"stopped": false, "killed": true} {
		t.Run(name, func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
			fence := w.fence(80, region.Policy{})
			w.setAt(0, fence, 80, true)
			// It has told its neighbours to expect 400 ms of work, and never gets to say that it was less.
			stopped := w.load(fence, "g400000 4 0 g10 1 0 p10 1 0", 0, brief)
			if isKilled {
				w.sim.At(3*second, func() { _ = stopped.Cmd.Process.Kill() })
			}
			l := w.load(w.fence(0, region.Policy{}), largeKernels, second, brief+2*second)
			l.stallsAtMost(105 * ms)
			w.gets(100, 4, brief, brief+2*second, l)
		})
	}
}

// overwriteActivity replaces a fence's activity every 20 ms, from the first second on.
func (w *virtualWorld) overwriteActivity(fence region.Region, until time.Duration, content func(time.Duration) []byte) {
	for at := second; at < until; at += 20 * ms {
		w.sim.At(at, func() { _ = os.WriteFile(fence.Path(region.ActivityFile), content(at), 0o666) })
	}
}

func noBytes(time.Duration) []byte { return nil }

func randomBytes(t time.Duration) []byte {
	content := make([]byte, 512)
	_, _ = rand.NewChaCha8([32]byte{byte(t / ms), byte(t / second)}).Read(content)
	return content
}

func TestWhatANeighbourWritesCannotBreakAFloor(t *testing.T) {
	t.Parallel()
	// Every process of the fence claims to be at work for an hour to come, and the fence to have had nothing.
	alwaysBehind := func(t time.Duration) []byte {
		words := make([]uint64, 64)
		words[2] = uint64(30 * t)
		for i := 6; i < len(words); i += 2 {
			words[i], words[i+1] = uint64(sim.VirtualStart+t), uint64(sim.VirtualStart+t+time.Hour)
		}
		content, _ := binary.Append(nil, binary.NativeEndian, words)
		return content
	}
	for name, content := range map[string]func(time.Duration) []byte{
		"nothing": noBytes, "random bytes": randomBytes, "a claim": alwaysBehind,
	} {
		t.Run(name, func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
			neighbour := w.fence(30, region.Policy{})
			w.setAt(0, neighbour, 30, true)
			w.overwriteActivity(neighbour, brief, content)
			w.getsItsFloor(60, warm, brief, w.load(w.fence(60, region.Policy{}), largeKernels, 0, brief))
		})
	}
}

// runsBesideAnUnfencedProcess checks that a fence gets its share, or else what time-slicing leaves it.
func (w *virtualWorld) runsBesideAnUnfencedProcess(percent uint64, isCrowdedOut bool) {
	w.Helper()
	w.unfenced(0, end)
	fence := w.fence(percent, region.Policy{})
	w.gets(min(float64(percent), 46), 3, 2*warm, end, w.load(fence, oneGraph, 0, end))
	equal(w.world, "crowded out", w.usage(fence).GPUs[0].CrowdedAt != 0, isCrowdedOut)
}

// The unfenced process stands for the neighbour's own.
func TestABusyNeighbourWithUselessActivityCountsAsOneThatPublishesNothing(t *testing.T) {
	t.Parallel()
	// One process is always at work, by a clock that is so far from ours.
	byAnotherClock := func(offset time.Duration) func(time.Duration) []byte {
		return func(t time.Duration) []byte {
			words := make([]uint64, 64)
			words[1], words[2] = uint64(t), uint64(t)
			words[6], words[7] = uint64(sim.VirtualStart+offset+t), uint64(sim.VirtualStart+offset+t+20*ms)
			content, _ := binary.Append(nil, binary.NativeEndian, words)
			return content
		}
	}
	for name, content := range map[string]func(time.Duration) []byte{
		"nothing":          noBytes,
		"random bytes":     randomBytes,
		"a later clock":    byAnotherClock(time.Hour),
		"an earlier clock": byAnotherClock(-sim.VirtualStart / 2),
	} {
		for percent, isCrowdedOut := range map[uint64]bool{30: false, 70: true} {
			t.Run(fmt.Sprint(name, "/", percent), func(t *testing.T) {
				w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
				w.overwriteActivity(w.fence(30, region.Policy{}), end, content)
				w.runsBesideAnUnfencedProcess(percent, isCrowdedOut)
			})
		}
	}
}

// A process of the first release's library is no different: it publishes nothing.
func TestAnUnfencedProcessThatEatsIntoAFloorIsNoted(t *testing.T) {
	t.Parallel()
	for percent, isCrowdedOut := range map[uint64]bool{30: false, 70: true} {
		t.Run(fmt.Sprint(percent), func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
			w.runsBesideAnUnfencedProcess(percent, isCrowdedOut)
		})
	}
}

// The readings do not name such a load, either because it seldom runs or because they have the host's PIDs.
func TestALightLoadDoesNotPayForAnUnfencedProcess(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"550.54.14", "580.95.05"} {
		for _, isHigh := range []bool{false, true} {
			t.Run(fmt.Sprint(version, "/", isHigh), func(t *testing.T) {
				const length = 13 * second // A priority fetches the readings once in 10 s.
				w := newVirtualWorld(t, sim.Machine{VirtualClock: 2, Driver: version, HostPIDs: version < "570"})
				w.unfenced(0, length)
				fence := w.fence(30, region.Policy{})
				w.setAt(0, fence, 30, isHigh)
				w.load(fence, "g100 1 50000", second, length).result()
				equal(w.world, "the time that it waited", w.usage(fence).GPUs[0].Throttled, 0)
			})
		}
	}
}

func TestBesideAnUnfencedProcessAnOldDriverIsSaidToBeInexact(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 2, Driver: "550.54.14", HostPIDs: true})
	w.unfenced(0, end)
	l := w.load(w.fence(30, region.Policy{Lend: true}), largeKernels, 0, end)
	w.gets(30, 3, 2*warm, end, l)
	w.contains(w.output(w.Path("bin/gpufence"), "explain", "fence1"), "inexact-cap", "install driver 570 or later")
}

func TestARegionOfTheFirstReleaseKeepsItsCap(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
	fence := w.fence(0, region.Policy{})
	fence.Withdraw()
	w.ok(errors.Join(os.Remove(fence.Path(region.ActivityFile)), os.Remove(fence.Path(region.NeighboursDir))))
	w.setAt(second, fence, 30, false)
	w.gets(30, 2, warm, brief, w.load(fence, largeKernels, 0, brief))
}

// The simulator aborts a process that asks after an event while it is checkpointed, as the real driver crashes it.
func TestAProcessSurvivesACheckpointWithItsChargesAndItsShare(t *testing.T) {
	t.Parallel()
	for _, step := range []string{oneGraph, deepQueue, tinyKernels, "g5000 1 100000"} {
		t.Run(step, func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
			w.Env = append(w.Env, fmt.Sprint("CHECKPOINT=", (warm).Microseconds(), " ", (2*warm).Microseconds()))
			fence := w.fence(4, region.Policy{})
			var after region.GPUUsage
			w.sim.At(3*warm, func() { after = w.usage(fence).GPUs[0] })
			l := w.load(fence, step, 0, 12*second)
			w.gets(0, 0, warm+400*ms, 2*warm-200*ms, l)
			w.gets(4, 1, 3*warm, 12*second, l)
			equal(w.world, "all memory, and the context's", [2]uint64{after.Used, after.Context},
				[2]uint64{contextSize, contextSize})
			equal(w.world, "lines from the library, but for that on waiting",
				strings.Count(l.Log.String(), "gpufence:")-strings.Count(l.Log.String(), waitedMostly), 0)
		})
	}
}
