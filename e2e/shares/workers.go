package main

import (
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"sync"

	"github.com/gpufence/gpufence/e2e/rig"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/size"
)

// tenant is a fence's terms, and what its processes do.
type tenant struct {
	load           string // a function of models.py
	share          uint64 // in percent; 0 for none
	processes      int    // 0 stands for one
	lend, priority bool
}

func describe(tenants []tenant) string {
	var names []string
	for _, t := range tenants {
		name := t.load
		if t.processes > 1 {
			name = fmt.Sprint(t.processes, " × ", name)
		}
		if t.share != 0 {
			name += fmt.Sprint(" ", t.share)
		}
		if t.lend {
			name += " lent"
		}
		names = append(names, name)
	}
	return strings.Join(names, ", ")
}

// worker is a process of load.py. It lasts for the whole run, and so do its models.
type worker struct {
	*rig.Process
	loads []string
}

// container is a region and the workers in it. The bare driver's has no region.
type container struct {
	region  region.Region
	workers []*worker
}

// take returns some of the container's workers, and notes a load that they are to have.
func (c *container) take(from int, t tenant) group {
	to := from + max(t.processes, 1)
	for len(c.workers) < to {
		c.workers = append(c.workers, &worker{})
	}
	for _, w := range c.workers[from:to] {
		if !slices.Contains(w.loads, t.load) {
			w.loads = append(w.loads, t.load)
		}
	}
	return c.workers[from:to]
}

const maxTenants = 4

type bench struct {
	*rig.Rig
	options
	card  *rig.Card
	meter *rig.Meter

	bare            container
	strict, lenders [maxTenants]container
	solos           map[string]solo
	bars            []bar
	problems        []error
}

func (b *bench) containers() []*container {
	all := []*container{&b.bare}
	for i := range maxTenants {
		all = append(all, &b.strict[i], &b.lenders[i])
	}
	return all
}

func (b *bench) containerOf(place int, t tenant) *container {
	if t.lend {
		return &b.lenders[place]
	}
	return &b.strict[place]
}

// fenced returns the processes of each tenant, each in a fence of its own.
func (b *bench) fenced(tenants []tenant) (groups []group) {
	for i, t := range tenants {
		groups = append(groups, b.containerOf(i, t).take(0, t))
	}
	return groups
}

// unfenced returns as many processes on the bare driver.
func (b *bench) unfenced(tenants []tenant) (groups []group) {
	taken := 0
	for _, t := range tenants {
		groups = append(groups, b.bare.take(taken, t))
		taken += max(t.processes, 1)
	}
	return groups
}

// newBench starts all the workers that some trials need, at once.
func newBench(r *rig.Rig, o options, card *rig.Card, trials []trial) (*bench, error) {
	meter, err := card.Meter()
	if err != nil {
		return nil, err
	}
	b := &bench{Rig: r, options: o, card: card, meter: meter, solos: map[string]solo{}}
	for _, t := range trials {
		b.fenced(t.tenants)
		b.unfenced(t.tenants)
		for _, one := range t.tenants {
			b.bare.take(0, tenant{load: one.load})
		}
	}
	for i := range maxTenants {
		var errs [2]error
		b.strict[i].region, errs[0] = b.CreateRegion(fmt.Sprint("strict", i), b.limits(tenant{}), region.Policy{})
		lend := region.Policy{Lend: true}
		b.lenders[i].region, errs[1] = b.CreateRegion(fmt.Sprint("lend", i), b.limits(tenant{}), lend)
		if err := errors.Join(errs[:]...); err != nil {
			return nil, err
		}
	}
	var wg sync.WaitGroup
	var mu sync.Mutex
	for _, c := range b.containers() {
		for _, w := range c.workers {
			wg.Go(func() {
				p, err := b.Spawn(b.command(c, w.loads))
				mu.Lock()
				defer mu.Unlock()
				w.Process = p
				b.note(err)
			})
		}
	}
	wg.Wait()
	return b, errors.Join(b.problems...)
}

func (b *bench) command(c *container, loads []string) *exec.Cmd {
	argv := append([]string{b.python, b.Path("e2e/shares/load.py")}, loads...)
	if c == &b.bare {
		return b.Command(argv...)
	}
	return b.Inside(c.region, argv...)
}

func (b *bench) limits(t tenant) []region.Limit {
	return []region.Limit{{GPU: b.card.UUID, Memory: size.Unlimited, Compute: 10 * t.share, Priority: t.priority}}
}

// setTerms gives the tenants their shares, and takes away those of the other fences.
func (b *bench) setTerms(tenants ...tenant) {
	terms := map[*container]tenant{}
	for i, t := range tenants {
		terms[b.containerOf(i, t)] = t
	}
	for _, c := range b.containers()[1:] {
		b.note(c.region.SetLimits(b.limits(terms[c])))
	}
}

func (b *bench) ledger(c *container) region.GPUUsage {
	usage, err := c.region.Usage()
	b.note(err)
	return usage.On(b.card.UUID)
}

func (b *bench) note(err error) { b.problems = append(b.problems, err) }

func (b *bench) err() error {
	for _, c := range b.containers() {
		for _, w := range c.workers {
			if w.Err() != nil {
				return fmt.Errorf("%w: %s", w.Err(), w.Job.Log)
			}
		}
		if c != &b.bare && (b.ledger(c).Untimed || b.ledger(c).Unsampled) {
			return errors.New("the library could not measure the GPU")
		}
	}
	return errors.Join(b.problems...)
}
