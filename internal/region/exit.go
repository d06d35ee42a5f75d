package region

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gpufence/gpufence/internal/gpu"
)

// MaxExits is how many exit records a store keeps.
const MaxExits = 256

// Exit is what is remembered of a container after its region is gone.
type Exit struct {
	Owner     Owner     `json:"owner"`
	Time      time.Time `json:"time"`
	Processes uint64    `json:"processes"` // that ever allocated
	GPUs      []GPUExit `json:"gpus"`
	Problem   string    `json:"problem,omitempty"` // why the ledger could not be read
}

// GPUExit is the part of an Exit about one GPU, in bytes.
type GPUExit struct {
	GPU         gpu.UUID `json:"gpu"`
	Limit       uint64   `json:"limit"`
	Peak        uint64   `json:"peak"`
	Refusals    uint64   `json:"refusals"` // a count
	LastRefused uint64   `json:"lastRefused"`
	LastCause   Cause    `json:"lastCause,omitempty"`
	CardFull    uint64   `json:"cardFull"`  // a count
	Reclaimed   uint64   `json:"reclaimed"` // from processes that died holding memory

	// The rest is kept only under a compute share.
	Compute   uint64        `json:"compute,omitempty"` // thousandths
	GPUTime   time.Duration `json:"gpuTime,omitempty"`
	Throttled time.Duration `json:"throttled,omitempty"`
}

func (s Store) exitsDir() string { return filepath.Join(filepath.Dir(s.dir), "exits") }

// Retire records a region's last figures and removes it. It returns nil if the region is not there.
// The region goes even if the record cannot be kept.
func (s Store) Retire(r Region) (*Exit, error) {
	if _, err := os.Lstat(r.Dir); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	owner, ownerErr := r.Owner()
	usage, usageErr := r.Usage()
	exit := &Exit{Owner: owner, Time: time.Now().UTC(), Processes: usage.Claims}
	if err := errors.Join(ownerErr, usageErr); err != nil {
		exit.Problem = err.Error()
	}
	for _, used := range usage.GPUs {
		exit.GPUs = append(exit.GPUs, GPUExit{
			GPU: used.GPU, Limit: used.Memory, Peak: used.Peak, Refusals: used.Refusals, LastRefused: used.LastRefused,
			LastCause: used.LastCause, CardFull: used.CardFull,
			Reclaimed: addPages(used.Reclaimed, used.Stale/pageSize),
			Compute:   used.Compute, GPUTime: used.GPUTime, Throttled: used.Throttled,
		})
	}
	return exit, errors.Join(s.keep(exit, filepath.Base(r.Dir)), s.Remove(r))
}

func (s Store) keep(exit *Exit, name string) error {
	content, err := json.Marshal(exit)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(s.exitsDir(), 0o700); err != nil {
		return err
	}
	// The names sort by time.
	if err := os.WriteFile(filepath.Join(s.exitsDir(), fmt.Sprintf("%020d-%s.json", exit.Time.UnixNano(), name)), content, 0o600); err != nil {
		return err
	}
	entries, err := os.ReadDir(s.exitsDir())
	for _, entry := range entries[:max(0, len(entries)-MaxExits)] {
		_ = os.Remove(filepath.Join(s.exitsDir(), entry.Name())) // another process may have been quicker
	}
	return err
}

// Exits returns the records that are kept, newest first.
func (s Store) Exits() ([]Exit, error) { return s.exits("") }

// ExitsOf is Exits for one ID.
func (s Store) ExitsOf(id string) ([]Exit, error) {
	return s.exits("-" + filepath.Base(s.Region(id).Dir) + ".json")
}

func (s Store) exits(suffix string) ([]Exit, error) {
	entries, err := os.ReadDir(s.exitsDir())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var exits []Exit
	for _, entry := range slices.Backward(entries) {
		if !strings.HasSuffix(entry.Name(), suffix) {
			continue
		}
		var exit Exit
		// A record may be half written, or just pruned.
		if content, err := os.ReadFile(filepath.Join(s.exitsDir(), entry.Name())); err == nil && json.Unmarshal(content, &exit) == nil {
			exits = append(exits, exit)
		}
	}
	return exits, nil
}
