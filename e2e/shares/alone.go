package main

import (
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/gpufence/gpufence/e2e/probe"
	"github.com/gpufence/gpufence/e2e/rig"
	"github.com/gpufence/gpufence/internal/region"
)

var (
	aloneShares = []uint64{70, 30, 10}
	aloneTable  = &table{
		name:    "alone",
		title:   "Alone: GPU time by NVML, in percent (target: within 2 points of a share that the load can fill)",
		columns: []string{"Load", "Bare driver", "No share, at least", "70%", "30%", "10%", "Target"},
	}
	startTable = &table{
		name:    "start",
		title:   "Eight new processes start together under 30%: GPU time by NVML, in percent (target: within 5 points)",
		columns: []string{"0 to 2 s", "2 to 4 s", "4 to 6 s", "Target"},
	}
	peerTable = &table{
		name:    "peer",
		title:   "The peer, alone at 30%: GPU time by NVML, in percent",
		columns: []string{"Load", "Peer"},
	}
)

func aloneTrials(hasPeer bool) (trials []trial) {
	for _, load := range []string{
		"resnet", "finetune", "varying", "copies", "encoder", "decoder", "gemm", "small", "graph", "queue", "layers",
	} {
		trials = append(trials, trial{aloneTable, []tenant{{load: load}}, (*bench).alone})
	}
	trials = append(trials, trial{startTable, nil, (*bench).startTogether})
	if hasPeer {
		trials = append(trials, trial{peerTable, []tenant{{load: "gemm"}}, (*bench).peerAlone})
	}
	return trials
}

// alone changes the share under the running load.
func (b *bench) alone(t trial) {
	load := t.tenants[0].load
	b.runAlone(t.tenants)
	bare := b.solos[load].utilization
	groups := b.fenced(t.tenants)
	start(t.tenants, groups)
	time.Sleep(settle * 2 / 3)
	before := b.utilization(b.window / 3)
	got := make([]series, len(aloneShares))
	for i, share := range aloneShares {
		b.setTerms(tenant{share: share})
		time.Sleep(settle * 2 / 3)
		tell("lap", groups...) // A load answers only once the work that it queued without a share has run.
		for range laps {       // A lap spans several of the longest steps and rests.
			got[i] = append(got[i], b.utilization(b.window*3/2/laps))
		}
	}
	b.setTerms()
	// What a load that is bound by the CPU can fill varies by a third from one second to another.
	without := series{before}
	if before < busyWithoutGaps {
		_, after := b.measure(b.window*3/2, groups...)
		without = append(without, after...)
	}
	tell("stop", groups...)

	least := slices.Min(without)
	cells := []string{load, fmt.Sprintf("%.0f", bare), fmt.Sprintf("%.0f", least)}
	isMet := true
	for i, share := range aloneShares {
		cells = append(cells, got[i].format(1))
		canFill := least >= float64(share)+2
		isMet = isMet && (math.Abs(got[i].mean()-float64(share)) <= 2 || !canFill)
	}
	t.table.row(append(cells, verdict(isMet))...)
}

// startTogether needs processes that have timed nothing yet, so it starts probes. Each runs about 20 ms of work at a
// time, four times between synchronisations.
func (b *bench) startTogether(t trial) {
	const (
		processes = 8
		steps     = 4 // They take each process 8 s.
		countDown = ".reg .pred %p;\n.shared .u64 s;\nagain:\nst.volatile.shared.u64 [s], %r0;\n" +
			"ld.volatile.shared.u64 %r0, [s];\nsub.u64 %r0, %r0, 1;\nsetp.ne.u64 %p, %r0, 0;\n@%p bra again;"
		trialTurns = 100_000
	)
	fence, err := b.CreateRegion("together", b.limits(tenant{share: 30}), region.Policy{})
	if err != nil {
		b.note(err)
		return
	}
	prepare := func(p *rig.Process) uint64 {
		p.Use(0)
		module := p.Must("cuModuleLoadData", probe.Out, probe.PTX("", countDown))
		return p.Must("cuModuleGetFunction", probe.Out, module, "k")
	}
	all := make([]*rig.Process, processes+1)
	kernels := make([]uint64, len(all))
	var wg sync.WaitGroup
	for i := range all {
		cmd := b.Inside(fence, b.Probe())
		if i == processes {
			cmd = b.Command(b.Probe())
		}
		if all[i], err = b.Spawn(cmd); err != nil {
			b.note(err)
			return
		}
		wg.Go(func() { kernels[i] = prepare(all[i]) })
	}
	wg.Wait()
	bare := all[processes]
	trialRun := []probe.Call{bare.Launch(kernels[processes], trialTurns), bare.Fn("cuCtxSynchronize")}
	bare.Time(2, trialRun...)
	turns := uint64(trialTurns * 20 * time.Millisecond / max(bare.Time(1, trialRun...), 1))
	time.Sleep(settle)
	b.utilization(0) // This ends as one of NVML's periods begins.
	// Each measurement ends in the middle of a period, and so has exactly ten whole ones.
	end := time.Now().Add(100 * time.Millisecond)

	for i, p := range all[:processes] {
		launch := p.Launch(kernels[i], turns)
		p.Send(probe.Loop(steps, launch, launch, launch, launch, p.Fn("cuCtxSynchronize")))
	}
	var cells []string
	isMet := true
	for range 3 {
		end = end.Add(2 * time.Second)
		got := b.utilizationUntil(end)
		cells = append(cells, fmt.Sprintf("%.1f", got))
		isMet = isMet && math.Abs(got-30) <= 5
	}
	for _, p := range all {
		b.note(p.Err())
		p.Kill()
	}
	b.note(b.Store().Remove(fence))
	t.table.row(append(cells, verdict(isMet))...)
}

// peerAlone starts the peer at a quiet moment: HAMi-core tells its own PID by which process is new on the card.
func (b *bench) peerAlone(t trial) {
	env, err := b.PeerEnv(b.card, b.peer, b.peerEnv)
	cmd := b.command(&b.bare, []string{t.tenants[0].load})
	cmd.Env = append(cmd.Env, env...)
	var p *rig.Process
	if err == nil {
		p, err = b.Spawn(cmd)
	}
	if err != nil {
		b.note(err)
		return
	}
	groups := []group{{{Process: p}}}
	start(t.tenants, groups)
	time.Sleep(b.window)
	_, card := b.measure(b.window, groups...)
	b.note(p.Err())
	p.Kill()
	t.table.row(t.tenants[0].load, card.format(1))
}
