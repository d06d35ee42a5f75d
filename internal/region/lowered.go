package region

import (
	"errors"
	"os"
)

// WriteLowered fills another directory with a view of the region that has lower limits. The ledger and the activity
// are the region's own, so that all use still counts against the region's limits too. list has its GPUs, in order.
func (r Region) WriteLowered(to Region, list []Limit) error {
	stored, err := r.readLimits()
	if err != nil {
		return err
	}
	for i, limit := range list {
		stored.GPUs[i].Memory = limit.Memory
		stored.GPUs[i].Compute = limit.Compute
	}
	err = errors.Join(
		writeFile(to.Path(LimitsFile), os.O_TRUNC, bytesOf(stored), 0o644),
		os.Link(r.Path(LedgerFile), to.Path(LedgerFile)),
	)
	if err != nil || stored.ID == 0 { // A region of the first release has no more.
		return err
	}
	return errors.Join(
		os.Link(r.Path(ActivityFile), to.Path(ActivityFile)),
		os.Symlink(neighboursPath, to.Path(NeighboursDir)),
	)
}
