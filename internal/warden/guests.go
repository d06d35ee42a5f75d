package warden

import (
	"github.com/gpufence/gpufence/internal/fence"
	"github.com/gpufence/gpufence/internal/region"
)

// A guest is a container that a hook or another daemon fenced. It is swept like our own, and never released.

// findGuests returns the containers that have a region and a cgroup, and are not among our own.
func (w *Warden) findGuests(own []*tracked) (list []*tracked) {
	isOwn := make(map[region.Region]bool, len(own))
	for _, t := range own {
		isOwn[w.region(t)] = true
	}
	guests := map[region.Region]*tracked{}
	regions, _ := w.fencer.Store.List() // Adopt reports a store that is unreadable
	for _, r := range regions {
		if isOwn[r] {
			continue
		}
		owner, err := r.Owner()
		hasBegun := owner.Init != region.Process{}
		// The cgroup of one that has ended may be another container's by now.
		if err != nil || owner.Cgroup == "" || hasBegun && !owner.Init.IsAlive() {
			continue
		}
		t := w.guests[r]
		if t == nil || t.Owner.Init != owner.Init { // a restart keeps the ID
			t = w.newTracked(Container{Container: fence.Container{Owner: owner}, Fenced: true, Running: hasBegun})
		}
		guests[r], list = t, append(list, t)
	}
	w.guests = guests
	return list
}
