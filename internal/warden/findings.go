package warden

import (
	"maps"
	"slices"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/status"
)

// sweepsNeeded is two for most kinds: NVML, cgroups and ledgers are not read at one instant, and the
// card frees a dead process's memory a moment late.
func sweepsNeeded(k status.Kind) int {
	if k == status.Unfenced || k == status.GrownLedger {
		return 1
	}
	return 2
}

type findingKey struct {
	container *tracked // nil for a finding about a GPU
	gpu       gpu.UUID
	kind      status.Kind
}

type finding struct {
	status.Finding
	container *tracked
	act       func() // in each sweep once it is confirmed; may be nil
}

type findings []finding

func (f *findings) add(t *tracked, uuid gpu.UUID, k status.Kind, format string, args ...any) {
	*f = append(*f, finding{Finding: status.Found(k, uuid, format, args...), container: t})
}

// report logs a finding once when it is confirmed, and once when it has passed. It returns those that are confirmed.
func (w *Warden) report(found findings) (confirmed findings) {
	seen := map[findingKey]int{}
	for _, f := range found {
		key := findingKey{f.container, f.GPU, f.Kind}
		seen[key] = w.seen[key] + 1
		if seen[key] < sweepsNeeded(f.Kind) {
			continue
		}
		if seen[key] == sweepsNeeded(f.Kind) {
			w.logFor(key).Warn(f.Text)
		}
		if confirmed = append(confirmed, f); f.act != nil {
			f.act()
		}
	}
	for key, count := range w.seen {
		if seen[key] == 0 && count >= sweepsNeeded(key.kind) {
			w.logFor(key).Info("no longer found")
		}
	}
	w.seen = seen
	return confirmed
}

func (w *Warden) logFor(key findingKey) *logrus.Entry {
	log := w.log.WithField("finding", key.kind)
	if key.container != nil {
		log = key.container.log.WithField("finding", key.kind)
	}
	if key.gpu != (gpu.UUID{}) {
		log = log.WithField("gpu", key.gpu.String())
	}
	return log
}

// leaveNotes tells gpufence ps and the metrics what was found.
func (w *Warden) leaveNotes(confirmed findings) {
	notes := map[*tracked]status.Note{}
	for _, f := range confirmed {
		if t := f.container; t != nil {
			note := status.Note{Owner: t.owner(), Unfenced: !t.Fenced, Findings: append(notes[t].Findings, f.Finding)}
			if note.Unfenced {
				note.Asked = t.limits
			}
			notes[t] = note
		}
	}
	w.mu.Lock()
	runtime := w.runtime
	w.mu.Unlock()
	// A sweep can wait for NVML twice.
	err := w.notes().Leave(runtime, slices.Collect(maps.Values(notes)), time.Now().Add(2*(w.config.SweepInterval+nvmlPatience)))
	if err != nil && !w.notesFailed {
		w.log.WithError(err).Error("cannot note the findings, so gpufence ps and the metrics miss some")
	}
	w.notesFailed = err != nil
}

func (w *Warden) notes() status.Notes { return status.Notes{StateDir: w.config.StateDir} }
