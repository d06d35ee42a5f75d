package warden

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/size"
	"github.com/gpufence/gpufence/internal/status"
)

// enforce kills a container's largest processes on a GPU until it fits, if that is the policy.
func (w *Warden) enforce(t *tracked, uuid gpu.UUID, held map[int]uint64, total uint64) {
	if w.config.OverLimit != config.Kill || w.isAudited(t) {
		return
	}
	limit := status.LimitOn(t.limits, uuid)
	for _, pid := range slices.SortedFunc(maps.Keys(held), func(a, b int) int { return cmp.Or(cmp.Compare(held[b], held[a]), b-a) }) {
		if total <= limit {
			return
		}
		w.kill(t, status.Kill{Owner: t.owner(), Time: time.Now().UTC(), GPU: uuid, PID: pid, Held: held[pid], Total: total, Limit: limit})
		total -= held[pid]
	}
}

func (w *Warden) kill(t *tracked, kill status.Kill) {
	log := t.log.WithFields(logrus.Fields{"pid": kill.PID, "held": size.Format(kill.Held)})
	killed, err := w.cgroups.Kill(t.Owner.Cgroup, kill.PID)
	if err != nil {
		log.WithError(err).Error("cannot kill a process that is over the limit")
	}
	if !killed {
		return
	}
	w.count(Stats{Kills: 1})
	if err := w.notes().Record(kill); err != nil {
		log.WithError(err).Error("cannot record a kill for gpufence explain")
	}
	log.Warn("killed a process that was over the limit")
}
