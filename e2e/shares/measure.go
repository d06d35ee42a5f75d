package main

import (
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"time"
)

const (
	// settle is two of NVML's periods and the time that a fence's usage takes to fade.
	settle = 700 * time.Millisecond
	laps   = 3
	// A load that keeps the GPU less busy than this, in percent, has gaps in which it waits for the CPU.
	busyWithoutGaps = 90
)

// group is workers whose steps are counted together.
type group []*worker

// figures are what a group did in one lap. Times are in seconds.
type figures struct {
	rate      float64 // steps a second
	busy      float64 // the part of the time that was spent in steps
	latencies series  // of each step, from when it was due
}

// tell makes a request of all workers at once, since each answers only at the end of a step.
func tell(request string, groups ...group) []figures {
	results := make([]figures, len(groups))
	var wg sync.WaitGroup
	var mu sync.Mutex
	for i, g := range groups {
		for _, w := range g {
			wg.Go(func() {
				var answer struct {
					Steps, Elapsed, Busy float64
					Latencies            []float64
				}
				if err := json.Unmarshal([]byte(w.Ask(request)), &answer); err != nil {
					w.Failf("read the answer to %q: %w", request, err)
				}
				mu.Lock()
				defer mu.Unlock()
				results[i].rate += answer.Steps / answer.Elapsed
				results[i].busy += answer.Busy / answer.Elapsed
				results[i].latencies = slices.Concat(results[i].latencies, answer.Latencies)
			})
		}
	}
	wg.Wait()
	return results
}

func start(tenants []tenant, groups []group) {
	for i, t := range tenants {
		tell(fmt.Sprint("run ", t.load, " 0"), groups[i])
	}
}

// utilization watches the GPU for a while, and returns how busy it was in percent.
func (b *bench) utilization(window time.Duration) float64 {
	b.note(b.meter.Restart())
	return b.utilizationUntil(time.Now().Add(window))
}

// utilizationUntil goes on from the end of the last measurement.
func (b *bench) utilizationUntil(end time.Time) float64 {
	time.Sleep(time.Until(end))
	percent, err := b.meter.Busy()
	b.note(err)
	return percent
}

// measure lets running groups settle and watches them for a window. It returns each group's steps a second in each
// lap, and the whole GPU's utilisation.
func (b *bench) measure(window time.Duration, groups ...group) (rates []series, card series) {
	time.Sleep(settle)
	tell("lap", groups...)
	rates = make([]series, len(groups))
	for range laps {
		card = append(card, b.utilization(window/laps))
		for i, f := range tell("lap", groups...) {
			rates[i] = append(rates[i], f.rate)
		}
	}
	return rates, card
}

// solo is what a load does alone on the bare driver.
type solo struct {
	rate        float64 // steps a second
	utilization float64 // in percent
}

// runAlone measures each load on the bare driver, once.
func (b *bench) runAlone(tenants []tenant) {
	for _, t := range tenants {
		if _, isKnown := b.solos[t.load]; isKnown {
			continue
		}
		one := []tenant{{load: t.load}}
		groups := b.unfenced(one)
		start(one, groups)
		rates, utilization := b.measure(b.window/3, groups...)
		// A load with gaps has phases, and NVML's readings lag behind the steps.
		if utilization.mean() < busyWithoutGaps {
			rates, utilization = b.measure(2*b.window, groups...)
		}
		tell("stop", groups...)
		b.solos[t.load] = solo{rates[0].mean(), utilization.mean()}
	}
}

// gpuTime is for a GPU that is shared, where NVML gives each reading whole to one process. It is the steps done, at
// the GPU time that a step took alone, in percent.
func (b *bench) gpuTime(load string, rates series) series {
	return rates.times(b.solos[load].utilization / b.solos[load].rate)
}
