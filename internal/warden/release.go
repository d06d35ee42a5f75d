package warden

import (
	"context"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpufence/gpufence/internal/size"
)

const (
	retryEvery = 200 * time.Millisecond
	// lockGrace bounds how long a slot's lock alone keeps a region. A container can pass such a
	// lock to a process elsewhere.
	lockGrace = time.Minute
)

func (w *Warden) releaseLoop(ctx context.Context) {
	var retry <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-w.stopped:
		case <-retry:
		}
		if retry = nil; w.releaseStopped() > 0 {
			retry = time.After(retryEvery)
		}
	}
}

// releaseStopped returns how many stopped containers still have processes.
func (w *Warden) releaseStopped() (waiting int) {
	for _, t := range w.matching(func(t *tracked) bool { return !t.stoppedAt.IsZero() }) {
		if w.hasProcesses(t) {
			waiting++
			continue
		}
		w.release(t)
	}
	return waiting
}

// hasProcesses also looks at the slots, for when the cgroup is out of our sight.
func (w *Warden) hasProcesses(t *tracked) bool {
	if pids, _ := w.cgroups.Procs(t.Owner.Cgroup); len(pids) > 0 {
		return true
	}
	usage, _ := w.region(t).Usage() // an unreadable ledger keeps nothing
	return usage.Processes > 0 && time.Since(t.stoppedAt) < lockGrace
}

func (w *Warden) release(t *tracked) {
	w.mu.Lock()
	current := w.containers[t.Owner.ID] == t // Adopt may have found it alive after all
	if current {
		delete(w.containers, t.Owner.ID)
	}
	w.mu.Unlock()
	if !current {
		return
	}
	if err := w.unmark(t.Owner.ID); err != nil {
		t.log.WithError(err).Error("cannot release cleanly")
	}
	// A hook may have fenced a container that we did not. That region is the hook's to remove.
	if owner, err := w.region(t).Owner(); err == nil && owner.Adapter != t.Owner.Adapter {
		return
	}
	exit, err := w.fencer.Release(t.Owner.ID)
	if err != nil {
		t.log.WithError(err).Error("cannot release cleanly")
	}
	if exit == nil {
		return
	}
	if exit.Problem != "" {
		t.log.WithField("problem", exit.Problem).Warn("released")
	}
	for _, used := range exit.GPUs {
		t.log.WithFields(logrus.Fields{
			"gpu": used.GPU.String(), "peak": size.Format(used.Peak), "refusals": used.Refusals,
			"reclaimed": size.Format(used.Reclaimed), "processes": exit.Processes,
		}).Info("released")
	}
}
