package region

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/size"
)

// Reservation is the sum of the limits on one GPU.
type Reservation struct {
	Memory   uint64 // bytes; a container with a compute share alone adds none
	Milligpu uint64 // compute shares, in thousandths
	Tenants  int
}

// With returns the reservation with one more limit in it.
func (r Reservation) With(limit Limit) Reservation {
	return Reservation{r.Memory + limit.Reserves(), r.Milligpu + limit.Compute, r.Tenants + 1}
}

// Reserves returns the bytes that a limit sets aside.
func (l Limit) Reserves() uint64 {
	if l.Memory == size.Unlimited {
		return 0
	}
	return l.Memory
}

// Reservations sums the limits files by GPU, but for those of the regions in except. It reads no
// ledger. A region that cannot be read is left out, and named in the error beside the sum of the others.
func (s Store) Reservations(except ...Region) (map[gpu.UUID]Reservation, error) {
	regions, err := s.List()
	var all []Limit
	for _, r := range regions {
		if slices.Contains(except, r) {
			continue
		}
		limits, unreadable := r.Limits()
		if !errors.Is(unreadable, os.ErrNotExist) { // released meanwhile
			err = errors.Join(err, unreadable)
		}
		all = append(all, limits...)
	}
	return Sum(all), err
}

// Sum adds limits up by GPU.
func Sum(limits []Limit) map[gpu.UUID]Reservation {
	type total struct {
		gpu gpu.UUID
		Reservation
	}
	var totals []total // a machine has few GPUs, so searching beats hashing
	for _, limit := range limits {
		i := 0
		for i < len(totals) && totals[i].gpu != limit.GPU {
			i++
		}
		if i == len(totals) {
			totals = append(totals, total{gpu: limit.GPU})
		}
		totals[i].Reservation = totals[i].With(limit)
	}
	sums := make(map[gpu.UUID]Reservation, len(totals))
	for _, t := range totals {
		sums[t.gpu] = t.Reservation
	}
	return sums
}

// Store returns the store that holds the region.
func (r Region) Store() Store { return Store{filepath.Dir(r.Dir)} }

// Lock keeps other processes from placing a workload, or changing a region's limits or owner, until
// the file is closed. It gives up when ctx ends.
func (s Store) Lock(ctx context.Context) (*os.File, error) {
	const longestPause = 10 * time.Millisecond
	stateDir := filepath.Dir(s.dir)
	if err := MakePrivate(stateDir); err != nil {
		return nil, fmt.Errorf("%w; the state directory must be writable by this user alone", err)
	}
	for pause := 200 * time.Microsecond; ; pause = min(2*pause, longestPause) {
		lock, err := LockDir(stateDir, unix.LOCK_EX|unix.LOCK_NB)
		if !errors.Is(err, unix.EWOULDBLOCK) {
			return lock, err
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("another process keeps %q locked; try again, and find it with lslocks if this lasts", stateDir)
		case <-time.After(pause):
		}
	}
}
