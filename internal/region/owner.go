package region

import (
	"encoding/json"
	"fmt"

	"github.com/gpufence/gpufence/internal/atomicfile"
	"github.com/gpufence/gpufence/internal/rawfile"
	"github.com/gpufence/gpufence/internal/request"
)

const ownerFile = "owner.json"

// CommandAdapter is the Adapter of a command that runs outside any container, and so has no cgroup.
const CommandAdapter = "run"

// Owner says whose a region is. The container cannot see it.
type Owner struct {
	ID      string  `json:"id"`
	Name    string  `json:"name"` // for people: namespace/pod/container, or a command
	Adapter string  `json:"adapter"`
	Runtime string  `json:"runtime,omitempty"` // tells apart runtimes that share an adapter
	Cgroup  string  `json:"cgroup,omitempty"`  // as in the OCI spec
	Origins Origins `json:"origins"`
	Init    Process `json:"init,omitzero"` // for adapters that have no daemon to ask
}

// Origins say where the values in force came from: an annotation, a flag, another tool's variable, a
// CDI device (gpufence.io/memory) or SetMemory and SetCompute. One with no Key was never given.
type Origins struct {
	Memory  request.Source `json:"memory,omitzero"`
	Compute request.Source `json:"compute,omitzero"`
	Devices request.Source `json:"devices,omitzero"` // no Key: the workload came with its GPUs
	Grant   request.Source `json:"grant,omitzero"`   // the milligpu that kubelet gave, which is a ceiling
}

// OriginsOf returns those of a request as it was made.
func OriginsOf(req request.Request) Origins {
	origins := Origins{Memory: req.MemorySource, Compute: req.ComputeSource, Devices: req.DevicesSource}
	if req.Granted {
		origins.Grant = req.Source
	}
	return origins
}

// The keys of values that `gpufence set` wrote.
const (
	SetMemory  = "gpufence set --memory"
	SetCompute = "gpufence set --compute"
)

// Owner reads whose the region is.
func (r Region) Owner() (Owner, error) {
	var owner Owner
	content, err := rawfile.Read(r.Path(ownerFile))
	if err != nil {
		return Owner{}, err
	}
	if err := json.Unmarshal(content, &owner); err != nil {
		return Owner{}, fmt.Errorf("read %q: %w", r.Path(ownerFile), err)
	}
	return owner, nil
}

// SetOwner replaces the region's owner in one step.
func (r Region) SetOwner(owner Owner) error { return atomicfile.WriteJSON(r.Path(ownerFile), owner) }
