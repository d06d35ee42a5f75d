package warden

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/size"
)

// kind is the value of a log line's "finding" field.
type kind string

const (
	overLimit   kind = "over-limit"
	noSlot      kind = "no-slot"
	uncharged   kind = "uncharged"
	unfenced    kind = "unfenced"
	badLedger   kind = "bad-ledger"
	grownLedger kind = "grown-ledger"
	noCgroup    kind = "no-cgroup"
	noOwner     kind = "unaccounted"
	noAnswer    kind = "gpu-unavailable"
)

// sweepsNeeded is two for most kinds: NVML, cgroups and ledgers are not read at one instant, and the
// card frees a dead process's memory a moment late.
func (k kind) sweepsNeeded() int {
	if k == unfenced || k == grownLedger {
		return 1
	}
	return 2
}

type findingKey struct {
	container *tracked // nil for a finding about a GPU
	gpu       gpu.UUID
	kind      kind
}

type finding struct {
	findingKey
	text string
	act  func() // in each sweep once it is confirmed; may be nil
}

type findings []finding

func (f *findings) add(t *tracked, uuid gpu.UUID, k kind, format string, args ...any) {
	*f = append(*f, finding{findingKey: findingKey{t, uuid, k}, text: fmt.Sprintf(format, args...)})
}

// report logs a finding once when it is confirmed, and once when it has passed.
func (w *Warden) report(found findings) {
	seen := map[findingKey]int{}
	for _, f := range found {
		count := w.seen[f.findingKey] + 1
		seen[f.findingKey] = count
		if count == f.kind.sweepsNeeded() {
			w.logFor(f.findingKey).Warn(f.text)
		}
		if count >= f.kind.sweepsNeeded() && f.act != nil {
			f.act()
		}
	}
	for key, count := range w.seen {
		if seen[key] == 0 && count >= key.kind.sweepsNeeded() {
			w.logFor(key).Info("no longer found")
		}
	}
	w.seen = seen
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

// enforce kills a container's largest processes on a GPU until the excess is gone, if that is the policy.
func (w *Warden) enforce(t *tracked, held map[int]uint64, excess uint64) {
	if w.config.OverLimit != config.Kill || w.isAudited(t) {
		return
	}
	for _, pid := range slices.SortedFunc(maps.Keys(held), func(a, b int) int { return cmp.Or(cmp.Compare(held[b], held[a]), b-a) }) {
		log := t.log.WithFields(logrus.Fields{"pid": pid, "held": size.Format(held[pid])})
		if killed, err := w.cgroups.Kill(t.Owner.Cgroup, pid); err != nil {
			log.WithError(err).Error("cannot kill a process that is over the limit")
		} else if killed {
			log.Warn("killed a process that was over the limit")
		}
		if held[pid] >= excess {
			return
		}
		excess -= held[pid]
	}
}
