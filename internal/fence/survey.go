package fence

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpufence/gpufence/internal/cgroup"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/placement"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/size"
)

const (
	surveyTimeout = 5 * time.Second
	// processOverhead is what the driver spends on a process and NVML puts down to nobody. Shares leave room for it.
	processOverhead = 12 * size.MiB
)

// survey is what NVML shows on some GPUs. No ledger has a say in it.
type survey struct {
	cards []placement.Card    // without their reservations
	own   map[gpu.UUID]uint64 // held by the region that it was made for; none of this is outside
}

// survey gives a GPU that does not answer a Problem. It leaves half of the time that ctx has.
func (f *Fencer) survey(ctx context.Context, devices []gpu.Device, own region.Region) survey {
	timeout := surveyTimeout
	if deadline, ok := ctx.Deadline(); ok {
		timeout = min(timeout, time.Until(deadline)/2)
	}
	f.collectCommands() // their reservations may be in the way
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	s := survey{placement.Cards(devices, nil), map[gpu.UUID]uint64{}}
	uses := make([]gpu.Use, len(devices))
	var wg sync.WaitGroup
	for i := range s.cards {
		if card := &s.cards[i]; card.Problem == nil {
			wg.Go(func() {
				uses[i], card.Problem = f.Use(ctx, card.UUID)
				card.Outside, card.Busy = uses[i].Total, len(uses[i].ByPID) > 0
			})
		}
	}
	wg.Wait()
	if !slices.ContainsFunc(s.cards, func(c placement.Card) bool { return c.Busy }) {
		return s
	}

	regions, _ := f.Store.List() // what cannot be put down to a region stays outside
	who := processes{cgroups: cgroup.Open(f.config.CgroupRoot), notes: map[string]string{}}
	for _, r := range regions {
		limits, _ := r.Limits()
		isMember := sync.OnceValue(func() func(int) bool { return who.of(r) })
		for _, limit := range limits {
			if i := slices.IndexFunc(devices, func(d gpu.Device) bool { return d.UUID == limit.GPU }); i >= 0 && len(uses[i].ByPID) > 0 {
				held, overhead := take(uses[i].ByPID, isMember())
				if r == own {
					s.own[limit.GPU] = held
				} else {
					held = min(held, limit.Reserves())
				}
				s.cards[i].Outside -= min(held+overhead, s.cards[i].Outside)
			}
		}
	}
	return s
}

// take removes some processes from a GPU's list, so that none is counted for two regions.
func take(byPID map[int]uint64, isMember func(pid int) bool) (held, overhead uint64) {
	for pid, bytes := range byPID {
		if isMember(pid) {
			held, overhead = held+bytes, overhead+processOverhead
			delete(byPID, pid)
		}
	}
	return held, overhead
}

// processes tells whose a process is.
type processes struct {
	cgroups cgroup.Tree
	notes   map[string]string // what has been read from /proc, by path
}

func (p processes) of(r region.Region) func(pid int) bool {
	owner, _ := r.Owner() // nobody's, if it has just gone
	if owner.Adapter == region.CommandAdapter {
		return func(pid int) bool { return p.read(pid, "maps", regionIn) == owner.ID }
	}
	pids, _ := p.cgroups.Procs(owner.Cgroup)
	if len(pids) > 0 || !owner.Init.IsAlive() {
		return func(pid int) bool { return slices.Contains(pids, pid) }
	}
	// A rootless container may have no cgroup.
	namespace := p.read(owner.Init.PID, "ns/mnt", os.Readlink)
	return func(pid int) bool { return namespace != "" && p.read(pid, "ns/mnt", os.Readlink) == namespace }
}

func (p processes) read(pid int, file string, how func(string) (string, error)) string {
	path := fmt.Sprintf("/proc/%d/%s", pid, file)
	if _, known := p.notes[path]; !known {
		p.notes[path], _ = how(path) // it may be gone, or another user's
	}
	return p.notes[path]
}

// regionIn goes by the mapped ledger. The environment would not do: vLLM's workers overwrite theirs with a title.
func regionIn(maps string) (string, error) {
	content, err := os.ReadFile(maps)
	for line := range strings.Lines(string(content)) {
		if path, ok := strings.CutSuffix(line, "/"+region.LedgerFile+"\n"); ok && strings.Contains(path, "/"+commandPrefix) {
			return filepath.Base(path), nil
		}
	}
	return "", err
}
