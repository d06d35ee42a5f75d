package region

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/rawfile"
)

// Region is the directory that holds one fence's files.
type Region struct {
	Dir string
}

// Limit is what the library enforces on one GPU.
type Limit struct {
	GPU     gpu.UUID
	Memory  uint64 // bytes, or size.Unlimited
	Compute uint64 // thousandths of the GPU's time; 0 is no cap
	// Priority makes the fence's neighbours yield to it, within its share.
	Priority bool `json:",omitempty"`
}

// LimitOn returns the limit on one GPU, and whether the list has one.
func LimitOn(limits []Limit, uuid gpu.UUID) (Limit, bool) {
	i := slices.IndexFunc(limits, func(l Limit) bool { return l.GPU == uuid })
	if i < 0 {
		return Limit{}, false
	}
	return limits[i], true
}

// Policy is how the library treats a container. The zero Policy enforces, and charges managed memory.
type Policy struct {
	Audit   bool // count and report, refuse nothing
	Managed Managed
	Lend    bool // a compute share may use time that nobody else wants
}

// Managed is what becomes of managed memory, which does not pass the gate.
type Managed string

// The policies for managed memory.
const (
	ManagedCharge Managed = "charge"
	ManagedAllow  Managed = "allow"
	ManagedDeny   Managed = "deny"
)

// Path returns the path of one of the region's files. filepath.Join would take a tenth of a sweep's time.
func (r Region) Path(file string) string { return r.Dir + "/" + file }

// Exists reports whether the region is there, with its ledger.
func (r Region) Exists() bool { return unix.Access(r.Path(LedgerFile), unix.F_OK) == nil }

// Limits reads the region's limits.
func (r Region) Limits() ([]Limit, error) {
	list, _, err := r.LimitsAndAudit()
	return list, err
}

// LimitsAndAudit is Limits and IsAudited in one reading.
func (r Region) LimitsAndAudit() (list []Limit, audited bool, err error) {
	stored, err := r.readLimits()
	if err != nil {
		return nil, false, err
	}
	list = make([]Limit, stored.Header.GPUCount)
	for i, on := range stored.GPUs[:len(list)] {
		list[i] = Limit{GPU: on.UUID, Memory: on.Memory, Compute: on.Compute, Priority: on.Priority != 0}
	}
	return list, stored.Audit != 0, nil
}

// SetLimits changes the limits under running processes. The GPUs must be the region's own.
func (r Region) SetLimits(list []Limit) error {
	current, err := r.Limits()
	if err != nil {
		return err
	}
	file, err := open(r.Path(LimitsFile), os.O_RDWR)
	if err != nil {
		return err
	}
	defer file.Close()
	// A write could be seen half done; a store through a mapping cannot.
	const length = int(unsafe.Sizeof(limits{}))
	mapped, err := unix.Mmap(int(file.Fd()), 0, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map %q: %w", file.Name(), err)
	}
	stored := (*limits)(unsafe.Pointer(&mapped[0]))
	for _, limit := range list {
		i := slices.IndexFunc(current, func(l Limit) bool { return l.GPU == limit.GPU })
		if i < 0 {
			err = errors.Join(err, fmt.Errorf("the container has no budget on %s", limit.GPU))
			continue
		}
		atomic.StoreUint64(&stored.GPUs[i].Memory, limit.Memory)
		atomic.StoreUint64(&stored.GPUs[i].Compute, limit.Compute)
		atomic.StoreUint64(&stored.GPUs[i].Priority, flag(limit.Priority))
	}
	if stored.ID != 0 && !slices.Equal(list, current) {
		err = errors.Join(err, r.Neighbours().notify())
	}
	return errors.Join(err, unix.Munmap(mapped))
}

func flag(isSet bool) uint64 {
	if isSet {
		return 1
	}
	return 0
}

// IsAudited reports whether the region was made to refuse nothing.
func (r Region) IsAudited() bool {
	_, audited, _ := r.LimitsAndAudit() // A region that cannot be read counts as enforcing.
	return audited
}

func (r Region) readLimits() (*limits, error) {
	path := r.Path(LimitsFile)
	file, err := rawfile.Open(path)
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

// open never waits: a container that holds a lease on its file would block a plain open. O_NONBLOCK also spares
// package os four calls of fcntl for each file.
func open(path string, flags int) (*os.File, error) {
	return os.OpenFile(path, flags|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0o644)
}

// Write makes the limits, an empty ledger and an empty activity file in the region's directory.
func (r Region) Write(list []Limit, policy Policy) error {
	if len(list) > maxGPUs {
		return fmt.Errorf("%d GPUs are more than the %d that one container can have", len(list), maxGPUs)
	}
	stored := limits{Header: newHeader(limitsMagic, len(list)), Audit: flag(policy.Audit), Lend: flag(policy.Lend)}
	stored.ID = uint64(newID())
	stored.Managed = uint64(max(0, slices.Index(managedPolicies, policy.Managed)))
	for i, limit := range list {
		stored.GPUs[i] = gpuLimits{UUID: limit.GPU, Memory: limit.Memory, Compute: limit.Compute}
		stored.GPUs[i].Priority = flag(limit.Priority)
	}
	// Writing the pages that will be used makes a full tmpfs fail now, not as SIGBUS in the container.
	blank := make([]byte, gpusOffset+int64(len(list))*gpuLedgerSize)
	copy(blank, bytesOf(new(newHeader(ledgerMagic, len(list)))))
	return errors.Join(
		writeFile(r.Path(LimitsFile), os.O_TRUNC, bytesOf(&stored), 0o644),
		writeFile(r.Path(LedgerFile), os.O_TRUNC, blank, 0o666), // for any uid in the container
		os.Truncate(r.Path(LedgerFile), ledgerSize),
		writeFile(r.Path(ActivityFile), os.O_TRUNC, make([]byte, len(list)*activitySize), 0o666),
		os.Symlink(neighboursPath, r.Path(NeighboursDir)), // for a command, which has no mounts
	)
}

// writeFile sets the mode whatever the umask.
func writeFile(path string, flags int, content []byte, mode os.FileMode) error {
	file, err := open(path, os.O_WRONLY|os.O_CREATE|flags)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return errors.Join(err, file.Chmod(mode), file.Close())
}
