package region

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/gpu"
)

// Region is the directory that holds one container's files.
type Region struct {
	Dir string
}

// Limit is a container's budget on one GPU.
type Limit struct {
	GPU    gpu.UUID
	Memory uint64 // bytes
}

// Policy is how the library treats a container. The zero Policy enforces, and charges managed memory.
type Policy struct {
	Audit   bool // count and report, refuse nothing
	Managed Managed
}

// Managed is what becomes of managed memory, which does not pass the gate.
type Managed string

// The policies for managed memory.
const (
	ManagedCharge Managed = "charge"
	ManagedAllow  Managed = "allow"
	ManagedDeny   Managed = "deny"
)

// Path returns the path of one of the region's files.
func (r Region) Path(file string) string { return filepath.Join(r.Dir, file) }

// Limits reads the region's limits.
func (r Region) Limits() ([]Limit, error) {
	stored, err := r.readLimits()
	if err != nil {
		return nil, err
	}
	list := make([]Limit, stored.Header.GPUCount)
	for i := range list {
		list[i] = Limit{GPU: stored.GPUs[i].UUID, Memory: stored.GPUs[i].Memory}
	}
	return list, nil
}

// IsAudited reports whether the region was made to refuse nothing.
func (r Region) IsAudited() bool {
	stored, err := r.readLimits()
	return err == nil && stored.Audit != 0
}

func (r Region) readLimits() (*limits, error) {
	path := r.Path(LimitsFile)
	file, err := open(path, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var stored limits
	if _, err := file.ReadAt(bytesOf(&stored), 0); err != nil {
		return nil, fmt.Errorf("read %q: %w", path, err)
	}
	count := int(stored.Header.GPUCount)
	if count > maxGPUs || stored.Header != newHeader(limitsMagic, count) {
		return nil, fmt.Errorf("read %q: not a limits file of format version %d", path, formatVersion)
	}
	return &stored, nil
}

// open never waits: a container that holds a lease on its file would block a plain open.
func open(path string, flag int) (*os.File, error) {
	return os.OpenFile(path, flag|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
}

func (r Region) write(owner Owner, list []Limit, policy Policy) error {
	if len(list) > maxGPUs {
		return fmt.Errorf("%d GPUs are more than the %d that one container can have", len(list), maxGPUs)
	}
	stored := limits{Header: newHeader(limitsMagic, len(list))}
	stored.Managed = uint64(max(0, slices.Index(managedPolicies, policy.Managed)))
	if policy.Audit {
		stored.Audit = 1
	}
	for i, limit := range list {
		stored.GPUs[i] = gpuLimits{UUID: limit.GPU, Memory: limit.Memory}
	}
	// Writing the pages that will be used makes a full tmpfs fail now, not as SIGBUS in the container.
	blank := make([]byte, gpusOffset+int64(len(list))*gpuLedgerSize)
	copy(blank, bytesOf(new(newHeader(ledgerMagic, len(list)))))
	notes, err := json.Marshal(owner)
	if err != nil {
		return err
	}
	return errors.Join(
		writeFile(r.Path(ownerFile), notes, 0o600),
		writeFile(r.Path(LimitsFile), bytesOf(&stored), 0o644),
		writeFile(r.Path(LedgerFile), blank, 0o666), // for any uid in the container
		os.Truncate(r.Path(LedgerFile), ledgerSize),
	)
}

// writeFile sets the mode whatever the umask.
func writeFile(path string, content []byte, mode os.FileMode) error {
	if err := os.WriteFile(path, content, mode); err != nil {
		return err
	}
	return os.Chmod(path, mode)
}
