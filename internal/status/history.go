package status

import (
	"time"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
)

// window is the shortest time that utilisation is taken over. A share is held in bursts.
const window = time.Second

// history is what one reading leaves for the next, so it ends with its containers.
type history map[subject]memo

type subject struct {
	id   string
	init region.Process // a restart keeps the ID
	gpu  gpu.UUID
	kind Kind // of a suspicion; empty for a ledger
}

type memo struct {
	since       time.Time
	gpuTime     time.Duration // at since
	utilization *float64      // until since
	reclaimed   uint64
}

// confirmed returns those findings that the reading before had too.
func (p *pass) confirmed(c *Container, suspected ...Finding) (found []Finding) {
	for _, f := range suspected {
		key := subject{c.ID, c.owner.Init, f.GPU, f.Kind}
		p.now[key] = memo{}
		if _, again := p.past[key]; again {
			found = append(found, f)
		} else {
			p.unsure = true
		}
	}
	return found
}

// follow fills in what takes two readings of a ledger.
func (p *pass) follow(c *Container, used region.GPUUsage, ledger *Ledger) {
	key := subject{id: c.ID, init: c.owner.Init, gpu: used.GPU}
	last, known := p.past[key]
	now := time.Now()
	if !known || used.GPUTime < last.gpuTime {
		last = memo{since: now, gpuTime: used.GPUTime}
	} else if elapsed := now.Sub(last.since); elapsed >= window*9/10 { // a ticker can be early
		last.since, last.gpuTime, last.utilization = now, used.GPUTime, new(min(1, float64(used.GPUTime-last.gpuTime)/float64(elapsed)))
	}
	// A reading can fall between a dead slot's release and its count, and a counter must not dip.
	last.reclaimed = max(last.reclaimed, ledger.Reclaimed)
	p.now[key], ledger.Reclaimed = last, last.reclaimed
	switch {
	case used.Compute == 0 || used.Untimed:
	case c.Processes == 0 && last.utilization == nil:
		ledger.Utilization = new(0.0)
	default:
		ledger.Utilization, p.unsure = last.utilization, p.unsure || last.utilization == nil
	}
}
