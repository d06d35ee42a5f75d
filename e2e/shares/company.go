package main

import (
	"fmt"
	"strings"
	"time"
)

var (
	companyColumns = []string{"Fences", "Bare driver", "Fenced", "By their ledgers", "GPU busy", "Target"}
	companyTable   = &table{
		name: "company", columns: companyColumns,
		title: "In company: GPU time in percent (target: from 0.9 × the share − 1 to the share + 4)",
	}
	lendTable = &table{
		name: "lend", columns: companyColumns,
		title: "Lent: GPU time in percent (target: every floor holds, and the GPU is 95% busy)",
	}
)

func companyTrials() (trials []trial) {
	for _, tenants := range [][]tenant{
		{{load: "resnet", share: 70}, {load: "gemm", share: 30}},
		{{load: "finetune", share: 30}, {load: "resnet", share: 70}},
		{{load: "varying", share: 30}, {load: "gemm", share: 70}},
		{{load: "copies", share: 20}, {load: "resnet", share: 80}},
		{{load: "resnet", share: 70}, {load: "gemm", share: 30, processes: 4}},
		{{load: "resnet", share: 70}, {load: "gemm", processes: 4}},
		{{load: "varying", share: 20}, {load: "finetune", share: 30}, {load: "resnet", share: 50}},
		{
			{load: "varying", share: 25},
			{load: "finetune", share: 25},
			{load: "resnet", share: 25},
			{load: "gemm", share: 25},
		},
		{{load: "graph", share: 30}, {load: "small", share: 70}},
		{{load: "layers", share: 70}, {load: "queue", share: 30}},
	} {
		trials = append(trials, trial{companyTable, tenants, (*bench).company})
	}
	for _, tenants := range [][]tenant{
		{{load: "gemm", share: 10, lend: true}, {load: "gemm", share: 30, lend: true}},
		{{load: "gemm", share: 20, lend: true}, {load: "resnet", share: 30}},
	} {
		trials = append(trials, trial{lendTable, tenants, (*bench).company})
	}
	return trials
}

func (b *bench) charged(tenants []tenant) (times []time.Duration) {
	for i, t := range tenants {
		times = append(times, b.ledger(b.containerOf(i, t)).GPUTime)
	}
	return times
}

func (b *bench) company(t trial) {
	b.runAlone(t.tenants)
	groups := b.unfenced(t.tenants)
	start(t.tenants, groups)
	bare, _ := b.measure(b.window/4, groups...)
	tell("stop", groups...)

	groups = b.fenced(t.tenants)
	b.setTerms(t.tenants...)
	start(t.tenants, groups)
	time.Sleep(settle) // The fences start with no timing of these loads.
	began := time.Now()
	before := b.charged(t.tenants)
	fenced, card := b.measure(b.window, groups...)
	after := b.charged(t.tenants)
	elapsed := time.Since(began)
	tell("stop", groups...)
	b.setTerms()

	var bareCells, fencedCells, ledgerCells []string
	isMet := t.table != lendTable || card.mean() >= 95
	for i, tenant := range t.tenants {
		got := b.gpuTime(tenant.load, fenced[i])
		without := b.gpuTime(tenant.load, bare[i]).mean()
		bareCells = append(bareCells, fmt.Sprintf("%.0f", without))
		fencedCells = append(fencedCells, got.format(1))
		ledgerCells = append(ledgerCells, fmt.Sprintf("%.0f", 100*(after[i]-before[i]).Seconds()/elapsed.Seconds()))
		share := float64(tenant.share)
		isMet = isMet && got.mean() >= 0.9*share-1 && (got.mean() <= share+4 || share == 0 || tenant.lend)
		if t.table == companyTable && share != 0 {
			b.bars = append(b.bars, bar{describe(t.tenants), tenant.load, share, without, got.mean()})
		}
	}
	t.table.row(describe(t.tenants), strings.Join(bareCells, ", "), strings.Join(fencedCells, ", "),
		strings.Join(ledgerCells, ", "), fmt.Sprintf("%.0f", card.mean()), verdict(isMet))
}
