package tests

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/gpufence/gpufence/e2e/sim"
	"github.com/gpufence/gpufence/internal/region"
)

var mixes = flag.Int("mixes", 8, "how many random mixes of fences to run")

// randomMix returns two to four fences that together fill the GPU.
func randomMix(random *rand.Rand) (occupants []occupant) {
	steps := []string{
		varyingGraph, varyingGraph, varyingKernels, largeKernels, oneGraph, withGaps, oneToken, training, deepQueue,
		mixedKernels, shortGraph, longGraph, hugeKernel,
	}
	splits := [][]uint64{{30, 70}, {70, 30}, {50, 50}, {20, 80}, {20, 30, 50}, {25, 25, 25, 25}, {70, 0}, {30, 0}}
	for i, percent := range splits[random.IntN(len(splits))] {
		processes := 1
		if i == 1 && random.IntN(2) == 0 {
			processes = 3
		}
		occupants = append(occupants, occupant{percent, steps[random.IntN(len(steps))], processes})
	}
	return occupants
}

// Some mixes lose so much to switching that not every floor can hold, and the cost of a launch that takes several
// time slices is only estimated. docs/measurements.md counts the misses that this test logs.
func TestRandomMixesComeCloseToTheirShares(t *testing.T) {
	t.Parallel()
	const mostPoints = 2.0
	random := rand.New(rand.NewPCG(1, 2))
	for range *mixes {
		occupants := randomMix(random)
		t.Run(fmt.Sprint(occupants), func(t *testing.T) {
			w, all := company(t, sim.Machine{}, region.Policy{}, occupants...)
			miss := 0.0
			for i, occupant := range occupants {
				if share := float64(occupant.percent); share != 0 {
					got := w.percentOf(warm, brief, all[i]...)
					least, most := targetOf(share)
					miss = max(miss, least-got, got-most)
				}
			}
			if miss > 0 {
				t.Logf("a fence misses its target by %.1f points", miss)
			}
			if miss > mostPoints {
				t.Errorf("that is more than %.1f", mostPoints)
			}
		})
	}
}
