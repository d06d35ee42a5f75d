package tests

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpufence/gpufence/e2e/rig"
	"github.com/gpufence/gpufence/e2e/sim"
	"github.com/gpufence/gpufence/internal/allocation"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/size"
)

// These tests run on the simulator's virtual clock, so their times owe nothing to the machine.

const (
	second = time.Second
	ms     = time.Millisecond
	warm   = 2 * second // shares are judged from here to the end
	brief  = 5 * second
	end    = 8 * second
)

// Steps, as testdata/load.c reads them. The first four take 5 ms or a little less.
const (
	largeKernels = "1250 4 0"
	smallKernels = "20 240 0"
	oneGraph     = "5000 1 0"
	mixedKernels = "4000 1 0 8 100 0"
	deepQueue    = "1400 1000000 0"
	tinyKernels  = "2 1000 0" // the host cannot launch them as fast as they run
)

var loads = map[string]string{
	"large": largeKernels, "small": smallKernels, "graph": oneGraph, "mixed": mixedKernels, "deep": deepQueue,
}

type virtualWorld struct {
	*world
	program string
	fences  int
}

func newVirtualWorld(t *testing.T, machine sim.Machine) *virtualWorld {
	t.Helper()
	machine.GPUs = make([]sim.GPU, 1)
	w := &virtualWorld{world: newMachine(t, machine)}
	w.program = w.File("load")
	w.output("gcc", "-O1", "-rdynamic", "-o", w.program, "testdata/load.c", "-L"+w.sim.Dir, "-lcuda")
	return w
}

func limitsOf(percent uint64) []region.Limit {
	return []region.Limit{{GPU: sim.UUID(0), Memory: size.Unlimited, Compute: 10 * percent}}
}

func (w *virtualWorld) fence(percent uint64, policy region.Policy) region.Region {
	w.Helper()
	w.fences++
	name := fmt.Sprint("fence", w.fences)
	owner := allocation.Owner{ID: name, Name: name, Allocation: allocation.New(allocation.Runtime, limitsOf(percent))}
	fence, err := w.Store().Create(owner, policy)
	w.ok(err)
	return fence
}

type load struct {
	*rig.Job
	w     *virtualWorld
	fence region.Region
}

func (w *virtualWorld) argv(step string, from, to time.Duration) []string {
	return strings.Fields(fmt.Sprintf("%s %d %d %s", w.program, from.Microseconds(), to.Microseconds(), step))
}

// load starts a load in a fence, under a wrapper command if there is one.
func (w *virtualWorld) load(fence region.Region, step string, from, to time.Duration, wrapper ...string) load {
	w.Helper()
	job, err := w.Start(w.Inside(fence, slices.Concat(wrapper, w.argv(step, from, to))...))
	w.ok(err)
	return load{job, w, fence}
}

// unfenced starts a process that keeps the GPU busy, and has no fence.
func (w *virtualWorld) unfenced(from, to time.Duration) {
	w.Helper()
	_, err := w.Start(w.Command(w.argv(largeKernels, from, to)...))
	w.ok(err)
}

func (l load) result() (slowest time.Duration) {
	l.w.Helper()
	<-l.Done
	lines := strings.Split(strings.TrimSpace(l.Log.String()), "\n")
	if _, err := fmt.Sscan(lines[len(lines)-1], &slowest); err != nil {
		l.w.Fatalf("the load printed %q", l.Log)
	}
	return slowest
}

func (w *virtualWorld) gets(percent, within float64, from, to time.Duration, loads ...load) {
	w.Helper()
	w.getsBetween(percent-within, percent+within, from, to, loads...)
}

// percentOf waits for some loads to end, and returns how much of the GPU they had between two instants.
func (w *virtualWorld) percentOf(from, to time.Duration, loads ...load) float64 {
	w.Helper()
	var pids []int
	for _, l := range loads {
		l.result()
		pids = append(pids, l.Cmd.Process.Pid)
	}
	return 100 * w.sim.Share(from, to, pids...)
}

func (w *virtualWorld) getsBetween(least, most float64, from, to time.Duration, loads ...load) {
	w.Helper()
	got := w.percentOf(from, to, loads...)
	w.Logf("%.1f%% for %.1f to %.1f%%", got, least, most)
	if got < least || got > most {
		w.Errorf("from %v to %v it had %.1f%% of the GPU; want %.1f to %.1f%%", from, to, got, least, most)
		for _, l := range loads {
			w.Logf("a load printed %q", l.Log)
		}
	}
}

func (l load) stallsAtMost(limit time.Duration) {
	l.w.Helper()
	if slowest := l.result(); slowest > limit {
		l.w.Errorf("a step took %v, more than %v", slowest, limit)
	}
}

func TestAloneALoadGetsItsShare(t *testing.T) {
	for name, step := range loads {
		for _, percent := range []uint64{10, 30, 70} {
			t.Run(fmt.Sprint(name, "/", percent), func(t *testing.T) {
				w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
				fence := w.fence(percent, region.Policy{})
				l := w.load(fence, step, 0, end)
				w.gets(float64(percent), 1, warm, end, l)
				if percent == 30 && step != deepQueue {
					l.stallsAtMost(50 * ms)
				}
				used, had := w.usage(fence).GPUs[0], w.sim.Share(0, end, l.Cmd.Process.Pid)*end.Seconds()
				miscounted := math.Abs(used.GPUTime.Seconds()/had-1) > 0.1
				if miscounted || used.Throttled < end/5 || used.Throttled > end+second {
					t.Errorf("it had %.2f s, and the ledger says %v and %v throttled",
						had, used.GPUTime, used.Throttled)
				}
			})
		}
	}
}

// Events misjudge such kernels; each driver's layout of the readings must put that right.
func TestTinyKernelsGetTheirShare(t *testing.T) {
	for _, version := range []string{"535.113.01", "550.54.14", "580.95.05"} {
		t.Run(version, func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 1, Driver: version, HostPIDs: version < "570"})
			fence := w.fence(10, region.Policy{})
			w.gets(10, 1, warm, end, w.load(fence, tinyKernels, 0, end))
			equal(w.world, "unsampled", w.usage(fence).GPUs[0].Unsampled, false)
		})
	}
}

// What events miss of a tiny kernel is large beside it, and nothing beside a large one.
func TestLargeKernelsDoNotPayForTheTinyOnesBeforeThem(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
	l := w.load(w.fence(30, region.Policy{}), "3 320000 0 1250 100000 0", 0, end)
	w.gets(30, 1.5, 3*second, brief, l)
}

func TestAloneAnUnevenLoadGetsItsShare(t *testing.T) {
	machines := []sim.Machine{{VirtualClock: 1}, {VirtualClock: 1, Driver: "535.113.01", HostPIDs: true}}
	for _, step := range []string{varyingGraph, varyingKernels, copies, fourStreams, manyKinds} {
		for _, machine := range machines {
			t.Run(fmt.Sprint(step, "/", machine.Driver), func(t *testing.T) {
				w := newVirtualWorld(t, machine)
				l := w.load(w.fence(30, region.Policy{}), step, 0, end)
				w.gets(30, 2, warm, end, l)
				equal(w.world, "unnamed", w.usage(l.fence).GPUs[0].Unnamed, false)
			})
		}
	}
}

func TestEachOfAPairGetsItsShare(t *testing.T) {
	for _, steps := range [][2]string{
		{largeKernels, largeKernels}, {oneGraph, oneGraph}, {smallKernels, deepQueue}, {oneGraph, mixedKernels},
	} {
		for _, shares := range [][2]uint64{{30, 70}, {20, 40}} {
			t.Run(fmt.Sprint(steps, shares), func(t *testing.T) {
				w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
				a := w.load(w.fence(shares[0], region.Policy{}), steps[0], 0, end)
				b := w.load(w.fence(shares[1], region.Policy{}), steps[1], 0, end)
				if shares[0]+shares[1] == 100 { // Switching takes a twentieth of a full card.
					w.gets(28.5, 2, warm, end, a)
					w.gets(66.5, 2.5, warm, end, b)
				} else {
					w.gets(float64(shares[0]), 1, warm, end, a)
					w.gets(float64(shares[1]), 1, warm, end, b)
				}
				a.stallsAtMost(150 * ms)
			})
		}
	}
}

// Every timing of a long launch then includes the neighbour's slices.
func TestBesideANeighbourThatNeverRestsALoadGetsItsShare(t *testing.T) {
	for _, step := range []string{largeKernels, oneGraph, hugeKernel} {
		t.Run(step, func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
			w.load(w.fence(0, region.Policy{}), largeKernels, 0, end)
			w.gets(30, 4, warm, end, w.load(w.fence(30, region.Policy{}), step, 400*ms, end))
		})
	}
}

func TestProcessesDrawOnOneBudgetAndTheRestGoOnWithoutTheDead(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 4})
	fence := w.fence(40, region.Policy{})
	survivor := w.load(fence, largeKernels, 0, end+4*second)
	all := []load{survivor}
	for _, step := range []string{oneGraph, smallKernels, deepQueue} {
		all = append(all, w.load(fence, step, 0, end))
	}
	w.gets(40, 3, warm, end, all...)
	for _, l := range all {
		w.getsBetween(3, 25, warm, end, l)
	}
	w.gets(40, 2, end+400*ms, end+4*second, survivor)
	survivor.stallsAtMost(500 * ms)
}

func TestADeepQueueIsHeldFromItsFirstLaunch(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
	w.gets(30, 2, 0, 2*second, w.load(w.fence(30, region.Policy{}), deepQueue, 0, 3*second))
}

// Each of these defeats the pricing of single launches in some way.
func TestAwkwardLoadsGetTheirShareInTheEnd(t *testing.T) {
	for name, c := range map[string]struct {
		step     string
		from, to time.Duration
	}{
		"a cheap graph is now and then dear": {"g50 19 0 g30000 1 0", warm, 20 * second},
		"a cheap graph turns dear":           {"g10 10000 0" + strings.Repeat(" g20000 1 0", 400), 0, 20 * second},
		"every kernel is new":                {"n20000 1 0", warm, end},
		"hundreds of new kernels are queued": {"n2000 500 0", warm, end},
		"a kernel is slow to load":           {"s1000 16 0", second, 3 * second},
		"kernels take seconds":               {"1500000 40 0", 0, 100 * second},
	} {
		t.Run(name, func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
			w.gets(30, 2, c.from, c.to, w.load(w.fence(30, region.Policy{}), c.step, 0, c.to))
		})
	}
}

func TestInCompanyAGraphThatIsNowAndThenDearGetsItsShare(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
	w.load(w.fence(10, region.Policy{}), largeKernels, 0, 12*second)
	w.gets(30, 2, 4*second, 12*second, w.load(w.fence(30, region.Policy{}), "g50 19 0 g30000 1 0", 0, 12*second))
}

// The readings correct nothing here, and a launch picked at random is seldom the graph's.
func TestInCompanyACheapGraphThatTurnsDearAmongManyKernelsIsFound(t *testing.T) {
	for _, cheapLaunches := range []int{30000, 41000} {
		t.Run(fmt.Sprint(cheapLaunches), func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
			w.load(w.fence(30, region.Policy{}), largeKernels, 0, 12*second)
			step := fmt.Sprintf("g2 %d 0", cheapLaunches) + strings.Repeat(" 3 200 - g5000 1 0", 2000)
			w.gets(30, 2, end, 12*second, w.load(w.fence(30, region.Policy{}), step, 0, 12*second))
		})
	}
}

func TestProcessesThatEndBeforeTheirFirstTimingPayTheirShare(t *testing.T) {
	const count = 5
	w := newVirtualWorld(t, sim.Machine{VirtualClock: count})
	fence := w.fence(10, region.Policy{})
	var all []load
	for i := range time.Duration(count) {
		all = append(all, w.load(fence, "400000 1 0", i*second/2, i*second/2+ms))
	}
	for _, l := range all {
		l.result()
	}
	// The last one follows 1.6 s of work, which takes 16 s at this share. It starts 2 s in, and 0.5 s can be saved.
	if waited := w.usage(fence).GPUs[0].Throttled; waited < 13*second {
		t.Errorf("they waited only %v", waited)
	}
}

func TestAfterIdlingALoadGetsItsShareWhateverANeighbourDidMeanwhile(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
	w.load(w.fence(0, region.Policy{}), largeKernels, 3*second, 8*second)
	l := w.load(w.fence(30, region.Policy{}), "1250 500 10500000 1250 1000000 0", 0, 15*second)
	w.gets(30, 2, 13*second, 15*second, l)
}

func TestAfterIdlingALoadDoesNotPayForAnUnfencedProcessThatHasEnded(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
	w.unfenced(3*second, 6*second)
	l := w.load(w.fence(30, region.Policy{}), "1250 400 9000000 1250 100000 0", 0, 15*second)
	w.gets(30, 2, 12*second, 15*second, l)
}

const waitedMostly = "gpufence: this process waited to use the GPU for "

func TestAProcessThatWaitsMostOfItsTimeSaysSoOnce(t *testing.T) {
	t.Parallel()
	const twoPeriods = 23 * second
	for percent, lines := range map[uint64]int{10: 1, 70: 0} {
		t.Run(fmt.Sprint(percent), func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
			l := w.load(w.fence(percent, region.Policy{}), hugeKernel, 0, twoPeriods)
			l.result()
			equal(w.world, "lines about waiting", strings.Count(l.Log.String(), waitedMostly), lines)
			if lines > 0 {
				w.hasLine(l.Log.String(),
					waitedMostly+`(8[89]|9[01])% of the last 10 s, because its compute share was used up; .*`)
			}
		})
	}
	t.Run("beside a share", func(t *testing.T) {
		w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
		w.load(w.fence(90, region.Policy{}), hugeKernel, 0, 12*second)
		l := w.load(w.fence(0, region.Policy{}), hugeKernel, 0, 12*second)
		l.result()
		w.hasLine(l.Log.String(), waitedMostly+`\d+% of the last 10 s, for neighbours that have a share .*`)
	})
}

func TestALoadUnderItsShareNeverWaits(t *testing.T) {
	// A fence saves up from its first launch on, so the burst of 100 ms comes after a small launch and a pause.
	for _, step := range []string{"1250 4 15000", "10 1 400000 1000 100 0"} {
		t.Run(step, func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
			fence := w.fence(30, region.Policy{})
			w.load(fence, step, 0, end).result()
			used := w.usage(fence).GPUs[0]
			equal(w.world, "throttled, and charged", fmt.Sprint(used.Throttled, used.GPUTime > second), "0s true")
		})
	}
}

// Each new kind waits for its first timing behind 100 ms of work, which has been charged.
func TestABurstThatEndsInNewKindsKeepsItsSavings(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
	fence := w.fence(70, region.Policy{})
	w.load(fence, "1000 100 - n10 100 60000", 0, end).result()
	if waited := w.usage(fence).GPUs[0].Throttled; waited > second/2 { // A new fence has no savings at first.
		t.Errorf("it waited for %v", waited)
	}
}

func TestLentTimeGoesBackWithin400ms(t *testing.T) {
	for name, step := range loads {
		t.Run(name, func(t *testing.T) {
			w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
			const wakes, sleeps = 3 * second, 6 * second
			borrower := w.load(w.fence(30, region.Policy{Lend: true}), step, 0, end)
			neighbour := w.load(w.fence(70, region.Policy{}), largeKernels, wakes, sleeps)
			w.gets(100, 1, second, wakes, borrower)
			w.getsItsFloor(30, wakes+400*ms, sleeps, borrower)
			w.getsItsFloor(70, wakes+400*ms, sleeps, neighbour)
			w.gets(100, 1, sleeps+200*ms, end, borrower)
		})
	}
}

func TestTimeThatANeighbourLeavesIsLent(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 2})
	borrower := w.load(w.fence(20, region.Policy{Lend: true}), largeKernels, 0, end)
	neighbour := w.load(w.fence(30, region.Policy{}), largeKernels, 0, end)
	w.gets(67, 3, warm, end, borrower)
	w.gets(30, 1, warm, end, neighbour)
}

func TestWithoutUtilisationTheShareHoldsAndNothingIsLent(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 1, NoReadings: true})
	fence := w.fence(30, region.Policy{Lend: true})
	l := w.load(fence, largeKernels, 0, end)
	w.gets(30, 2, warm, end, l)
	equal(w.world, "lines about it", strings.Count(l.Log.String(), "cannot read the GPU's utilisation"), 1)
	equal(w.world, "unsampled", w.usage(fence).GPUs[0].Unsampled, true)
}

func TestWithoutEventsTheShareHoldsRoughlyAndSaysSo(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
	w.rebuildDriver("-DcuEventCreate=noEvents")
	fence := w.fence(30, region.Policy{})
	l := w.load(fence, largeKernels, 0, 12*second)
	w.gets(30, 3, 0, 12*second, l)
	w.contains(l.Log.String(), "the compute share is held only roughly")
	equal(w.world, "untimed", w.usage(fence).GPUs[0].Untimed, true)
}

func TestAnAuditCountsTimeAndHoldsNothingBack(t *testing.T) {
	w := newVirtualWorld(t, sim.Machine{VirtualClock: 1})
	fence := w.fence(30, region.Policy{Audit: true})
	w.gets(100, 2, 0, 3*second, w.load(fence, largeKernels, 0, 3*second))
	equal(w.world, "whole seconds counted", w.usage(fence).GPUs[0].GPUTime.Round(second), 3*second)
}
