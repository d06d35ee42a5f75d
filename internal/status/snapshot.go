package status

import (
	"time"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
	"github.com/gpufence/gpufence/internal/size"
)

// Snapshot is the machine at one moment. In all of its parts, a nil figure is one that is not known.
type Snapshot struct {
	Time       time.Time   `json:"time"`
	Cards      []Card      `json:"gpus"`
	Containers []Container `json:"containers"`        // by name
	Problem    string      `json:"problem,omitempty"` // why NVML lists no GPU

	readings []Reading
	unsure   bool // another reading would say more
}

// Card is one GPU.
type Card struct {
	Index         int      `json:"index"`
	UUID          gpu.UUID `json:"uuid"`
	Name          string   `json:"name"`
	Usable        uint64   `json:"usableBytes"`
	Reserved      uint64   `json:"reservedBytes"` // the sum of the limits
	Unreserved    uint64   `json:"unreservedBytes"`
	ReservedShare float64  `json:"reservedShare"`
	Containers    int      `json:"containers"`
	Memory        *Memory  `json:"memory"`
	Utilization   *float64 `json:"utilization"`
	Problem       string   `json:"problem,omitempty"`
}

// Memory is NVML's account of a card.
type Memory struct {
	Used         uint64 `json:"usedBytes"`
	Free         uint64 `json:"freeBytes"`
	Outside      uint64 `json:"outsideBytes"`      // held by processes of no listed container
	Unattributed uint64 `json:"unattributedBytes"` // held by no living process
}

// State says whether a container's limits apply.
type State string

// The states.
const (
	StateFenced   State = "fenced"
	StateAudit    State = "audit"
	StateUnfenced State = "unfenced"
	StateEnded    State = "ended" // and its region is yet to be collected
	StateExited   State = "exited"
)

// Container is a container, or a command under gpufence run.
type Container struct {
	ID        string    `json:"id"`
	Name      string    `json:"name"`
	Adapter   string    `json:"adapter"`
	State     State     `json:"state"`
	Processes int       `json:"processes"` // that run the library and have used a GPU
	Findings  []Finding `json:"findings"`
	GPUs      []Use     `json:"gpus"`

	owner region.Owner
	pids  []int // as we see them; nil if they are not known
}

// Use is one container's part of one GPU.
type Use struct {
	GPU    gpu.UUID `json:"uuid"`
	Index  *int     `json:"index"`
	Limit  *uint64  `json:"limitBytes"` // nil for none
	Share  *float64 `json:"share"`      // likewise
	NVML   *uint64  `json:"nvmlBytes"`
	Ledger *Ledger  `json:"ledger"`
}

// Ledger is the container's own word.
type Ledger struct {
	Used      uint64 `json:"usedBytes"` // the sum of the next three
	Context   uint64 `json:"contextBytes"`
	Buffer    uint64 `json:"bufferBytes"`
	Managed   uint64 `json:"managedBytes"`
	Peak      uint64 `json:"peakBytes"`
	Reclaimed uint64 `json:"reclaimedBytes"` // from processes that died holding memory

	Refusals    uint64       `json:"refusals"` // by the library
	CardFull    uint64       `json:"cardFull"` // refusals by the driver, within the limit
	LastRefused uint64       `json:"lastRefusedBytes"`
	LastCause   region.Cause `json:"lastCause,omitempty"`

	// The rest is kept only under a compute share.
	GPUSeconds       *float64 `json:"gpuSeconds"`
	ThrottledSeconds *float64 `json:"throttledSeconds"`
	Utilization      *float64 `json:"utilization"`
}

// Failures counts the requests that failed, whatever the cause.
func (l Ledger) Failures() uint64 { return add(l.Refusals, l.CardFull) }

// Held returns NVML's figure or the ledger's, whichever is more.
func (u Use) Held() (bytes uint64) {
	if u.Ledger != nil {
		bytes = u.Ledger.Used
	}
	if u.NVML != nil {
		bytes = max(bytes, *u.NVML)
	}
	return bytes
}

func newContainer(owner region.Owner, state State) Container {
	return Container{ID: owner.ID, Name: owner.Name, Adapter: owner.Adapter, State: state, Findings: []Finding{}, GPUs: []Use{}, owner: owner}
}

// IsCommand reports whether this is a command under gpufence run, and no container.
func (c Container) IsCommand() bool { return c.Adapter == region.CommandAdapter }

// note adds the findings that are news.
func (c *Container) note(findings ...Finding) {
next:
	for _, f := range findings {
		for _, known := range c.Findings {
			if known.Kind == f.Kind && known.GPU == f.GPU {
				continue next
			}
		}
		c.Findings = append(c.Findings, f)
	}
}

func newUse(limit region.Limit) Use {
	use := Use{GPU: limit.GPU}
	if limit.Memory != size.Unlimited {
		use.Limit = &limit.Memory
	}
	if limit.Compute != 0 {
		use.Share = new(float64(limit.Compute) / request.WholeGPU)
	}
	return use
}

func newLedger(used region.GPUUsage) *Ledger {
	ledger := &Ledger{
		Used: used.Used, Context: used.Context, Managed: used.Managed, Buffer: used.Used - min(used.Used, add(used.Context, used.Managed)),
		Peak: used.Peak, Reclaimed: add(used.Reclaimed, used.Stale),
		Refusals: used.Refusals, CardFull: used.CardFull, LastRefused: used.LastRefused, LastCause: used.LastCause,
	}
	if used.Compute != 0 {
		ledger.GPUSeconds, ledger.ThrottledSeconds = new(used.GPUTime.Seconds()), new(used.Throttled.Seconds())
	}
	return ledger
}

// add saturates, since a ledger can hold anything.
func add(a, b uint64) uint64 { return a + min(b, ^a) }
