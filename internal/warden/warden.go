// Package warden looks after the containers of one runtime once they are admitted. It releases each
// when its processes are gone, and sweeps them, with every other adapter's, for what the library
// could not stop. It keeps nothing that the regions and the runtime's list of containers cannot give it again.
package warden

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpufence/gpufence/internal/cgroup"
	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/fence"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/status"
)

// GPUs is the driver, as gpu.Node gives it. Each call returns when its context ends.
type GPUs interface {
	status.Memories
	LimitCgroup(ctx context.Context, gpu gpu.UUID, dir string, bytes uint64) error
}

// Container is a container that asked for a fence.
type Container struct {
	fence.Container
	Fenced  bool // it got one
	Running bool
}

type tracked struct {
	Container // Running is guarded by the warden's lock
	log       *logrus.Entry
	stoppedAt time.Time                // likewise; zero until it stops
	limited   map[gpu.UUID]driverLimit // Run's alone
	limits    []region.Limit           // likewise; as of the latest sweep
	cutting   atomic.Bool              // its ledger is being cut back
}

// isRunning needs the warden's lock.
func (t *tracked) isRunning() bool { return t.Running && t.stoppedAt.IsZero() }

// owner says where the request came from even if no region does.
func (t *tracked) owner() region.Owner {
	owner := t.Owner
	if !t.Fenced {
		owner.Origins = region.OriginsOf(t.Request)
	}
	return owner
}

// Warden is safe for concurrent use, and none of its methods but Run waits for NVML or a container.
type Warden struct {
	config  config.Config
	fencer  *fence.Fencer
	gpus    GPUs
	cgroups cgroup.Tree
	log     logrus.FieldLogger

	mu         sync.Mutex
	adapter    string // whose regions it releases; from Adopt
	runtime    string // likewise
	containers map[string]*tracked
	stats      Stats

	stopped, started chan struct{}
	seen             map[findingKey]int // in how many sweeps running
	guests           map[region.Region]*tracked
	notesFailed      bool
}

// Stats are the warden's own figures.
type Stats struct {
	Sweeps uint64
	Took   time.Duration // by all of them
	Kills  uint64
}

// Stats returns the figures since New.
func (w *Warden) Stats() Stats {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.stats
}

func (w *Warden) count(more Stats) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stats = Stats{w.stats.Sweeps + more.Sweeps, w.stats.Took + more.Took, w.stats.Kills + more.Kills}
}

// New returns a warden that does nothing until Run.
func New(settings config.Config, fencer *fence.Fencer, gpus GPUs, log logrus.FieldLogger) *Warden {
	return &Warden{
		config: settings, fencer: fencer, gpus: gpus, cgroups: cgroup.Open(settings.CgroupRoot), log: log,
		containers: map[string]*tracked{}, stopped: make(chan struct{}, 1), started: make(chan struct{}, 1),
	}
}

// Run works until ctx ends. Releasing runs apart from sweeping, since NVML can hang.
func (w *Warden) Run(ctx context.Context) {
	go w.releaseLoop(ctx)
	ticker := time.NewTicker(w.config.SweepInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-w.started:
			w.setDriverLimits(ctx)
		case <-ticker.C:
			w.Sweep(ctx)
		}
	}
}

func wake(loop chan struct{}) {
	select {
	case loop <- struct{}{}:
	default:
	}
}

func (w *Warden) newTracked(c Container) *tracked {
	return &tracked{Container: c, log: w.log.WithFields(logrus.Fields{"container": c.Owner.Name, "id": c.Owner.ID})}
}

// add needs the lock.
func (w *Warden) add(c Container) *tracked {
	t := w.newTracked(c)
	w.containers[c.Owner.ID] = t
	return t
}

// Track takes on a container that has just been created.
func (w *Warden) Track(c Container) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.add(c)
}

// Started notes that a container's cgroup exists.
func (w *Warden) Started(id string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if t := w.containers[id]; t != nil {
		t.Running = true
		wake(w.started)
	}
}

// Stopped has a container released once its processes are gone. It can be called for any container,
// and more than once.
func (w *Warden) Stopped(id string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if t := w.containers[id]; t != nil {
		w.stop(t)
	} else if owner, err := w.fencer.Store.Region(id).Owner(); err == nil && owner.Adapter == w.adapter {
		w.stop(w.addOrphan(owner))
	}
}

func (w *Warden) addOrphan(owner region.Owner) *tracked {
	return w.add(Container{Container: fence.Container{Owner: owner}, Fenced: true})
}

func (w *Warden) stop(t *tracked) {
	if t.stoppedAt.IsZero() {
		t.stoppedAt = time.Now()
	}
	wake(w.stopped)
}

// Adopt replaces what the warden knows by the runtime's own list. Regions that the same adapter made
// for the same runtime, and that are not on the list, are released. All others are left alone.
func (w *Warden) Adopt(adapter, runtime string, living []Container) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.adapter, w.runtime = adapter, runtime
	before := maps.Clone(w.containers)
	for _, c := range living {
		w.add(c)
		delete(before, c.Owner.ID)
	}
	for _, gone := range before {
		w.stop(gone)
	}
	regions, err := w.fencer.Store.List()
	if err != nil {
		return err
	}
	for _, r := range regions {
		if owner, err := r.Owner(); err == nil && owner.Adapter == adapter && owner.Runtime == runtime && w.containers[owner.ID] == nil {
			w.stop(w.addOrphan(owner))
		}
	}
	wake(w.started)
	return errors.Join(w.fencer.Store.RemoveScratch(), w.removeOrphanMarks(runtime))
}

// matching returns some of the containers. The test runs under the lock.
func (w *Warden) matching(test func(*tracked) bool) []*tracked {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(w.containers)), func(t *tracked) bool { return !test(t) })
}

func (w *Warden) region(t *tracked) region.Region { return w.fencer.Store.Region(t.Owner.ID) }
