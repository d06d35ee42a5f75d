package main

import (
	"fmt"
	"math"
	"slices"
	"time"
)

var (
	priorityTable = &table{
		name: "priority",
		title: "A service with a high priority: p50 and p99 in ms, and how much the batch jobs keep of the time " +
			"in which it has no request, in percent (target: 85)",
		columns: []string{
			"Service, batch jobs", "Alone", "Alone again", "Bare driver", "Fenced", "Of alone",
			"Jobs keep", "Jobs with no service", "Target",
		},
	}
	speedTable = &table{
		name:    "speed",
		title:   "Within their shares: speed, as a part of that on the bare driver (target: 0.95)",
		columns: []string{"Fences", "Bare again", "Fenced", "Target"},
	}
)

var requestsASecond = map[string]int{"encoder": 60, "decoder": 8}

func priorityTrials() []trial {
	encoder := tenant{load: "encoder", share: 30, priority: true}
	decoder := tenant{load: "decoder", share: 50, priority: true}
	resnet := tenant{load: "resnet"}
	within := func(p50, p99 float64) func(*bench, trial) {
		return func(b *bench, t trial) { b.priority(t, p50, p99) }
	}
	unbounded := math.Inf(1)
	return []trial{
		{priorityTable, []tenant{encoder, resnet}, within(unbounded, 1.5)},
		{priorityTable, []tenant{encoder, {load: "finetune"}}, within(unbounded, 1.5)},
		{priorityTable, []tenant{encoder, resnet, resnet, resnet}, within(unbounded, 2)},
		{priorityTable, []tenant{decoder, resnet}, within(1.3, unbounded)},
	}
}

// served is what a service and the batch jobs beside it did.
type served struct {
	latencies series // in milliseconds
	jobs      series // in each lap, their steps for each second in which the service had no request
}

func (s served) String() string {
	return fmt.Sprintf("%.2f, %s", s.latencies.quantile(0.5), s.latencies.formatQuantile(0.99))
}

// serve measures the first group as a service, while the others are running.
func serve(load string, window time.Duration, groups ...group) served {
	// A service that has just started is cold, and its neighbours have long queues.
	request := fmt.Sprint("serve ", load, " ", requestsASecond[load])
	tell(request, groups[0])
	time.Sleep(settle / 2)
	tell("lap", groups[1:]...)
	tell(request, groups[0])
	var result served
	for range laps {
		time.Sleep(window / laps)
		all := tell("lap", groups...)
		for _, seconds := range all[0].latencies {
			result.latencies = append(result.latencies, 1000*seconds)
		}
		var rate float64
		for _, job := range all[1:] {
			rate += job.rate
		}
		result.jobs = append(result.jobs, rate/(1-all[0].busy))
	}
	tell("stop", groups[0])
	return result
}

// totalRate returns the steps a second of all groups together, in each lap. The speed of a job that is bound by the
// CPU drifts, so it is measured both before and after the service.
func (b *bench) totalRate(groups []group) series {
	rates, _ := b.measure(b.window, slices.Concat(groups...))
	return rates[0]
}

// priority compares the service and the jobs with their own processes alone, since two processes differ in speed.
// With no share on the GPU their launches only pass through.
func (b *bench) priority(t trial, mostP50, mostP99 float64) {
	load := t.tenants[0].load
	window := 3 * b.window
	groups := b.unfenced(t.tenants)
	start(t.tenants[1:], groups[1:])
	bare := serve(load, window, groups...)
	tell("stop", groups...)

	groups = b.fenced(t.tenants)
	alone := serve(load, window, groups[0])
	start(t.tenants[1:], groups[1:])
	withoutService := b.totalRate(groups[1:])
	b.setTerms(t.tenants...)
	time.Sleep(settle)
	fenced := serve(load, window, groups...)
	b.setTerms()
	withoutService = append(withoutService, b.totalRate(groups[1:])...)
	tell("stop", groups...)
	again := serve(load, window, groups[0])

	p50 := fenced.latencies.quantile(0.5) / alone.latencies.quantile(0.5)
	p99 := fenced.latencies.quantile(0.99) / alone.latencies.quantile(0.99)
	kept := fenced.jobs.times(100 / withoutService.mean())
	drift := withoutService.times(100 / withoutService.mean())
	t.table.row(describe(t.tenants), alone.String(), again.String(), bare.String(), fenced.String(),
		fmt.Sprintf("%.2f×, %.2f×", p50, p99), kept.format(1), drift.format(1),
		verdict(p50 <= mostP50 && p99 <= mostP99 && kept.mean() >= 85))
}

func speedTrials() []trial {
	decoder := tenant{load: "decoder", share: 50}
	return []trial{
		{speedTable, []tenant{decoder, decoder}, (*bench).speed},
		{speedTable, []tenant{decoder}, (*bench).speed},
	}
}

// speed takes short turns, because a load that is bound by the CPU varies with the machine. The same processes run
// in all of them, and with no share on the GPU their launches only pass through.
func (b *bench) speed(t trial) {
	const rounds = 40
	groups := b.fenced(t.tenants)
	turn := func(terms ...tenant) []figures {
		b.setTerms(terms...)
		tell("lap", groups...)
		time.Sleep(b.window / 30)
		return tell("lap", groups...)
	}
	b.setTerms(t.tenants...)
	start(t.tenants, groups)
	time.Sleep(settle)
	again := make([]series, len(groups))
	fenced := make([]series, len(groups))
	before := turn()
	for range rounds {
		with := turn(t.tenants...)
		after := turn()
		for i := range groups {
			again[i] = append(again[i], after[i].rate/before[i].rate)
			fenced[i] = append(fenced[i], 2*with[i].rate/(before[i].rate+after[i].rate))
		}
		before = after
	}
	tell("stop", groups...)
	for i := range groups {
		t.table.row(fmt.Sprint(describe(t.tenants), ": number ", i+1), again[i].format(3), fenced[i].format(3),
			verdict(fenced[i].mean() >= 0.95))
	}
}
