package region

import (
	"encoding/json"
	"slices"

	"github.com/gpufence/gpufence/internal/atomicfile"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/rawfile"
)

const toleratedFile = "tolerated.json"

// Tolerated returns limits, which are the region's own, as the sweep's kill policy and the driver's
// cgroup limit must take them. Where `gpufence set` has put a limit below what the container held,
// Memory is the limit from before: the library refuses new allocations, and nothing may end a process
// for what it had. That lasts until a later `set` finds the container within its limit.
//
// Call it after reading limits, since `set` writes in the other order. For most regions it costs one
// failed open. The container cannot see or change the record.
func (r Region) Tolerated(limits []Limit) []Limit {
	var bytes map[gpu.UUID]uint64
	content, err := rawfile.Read(r.Path(toleratedFile))
	if err != nil || json.Unmarshal(content, &bytes) != nil {
		return limits
	}
	limits = slices.Clone(limits)
	for i, limit := range limits {
		limits[i].Memory = max(limit.Memory, bytes[limit.GPU])
	}
	return limits
}

// Tolerate replaces the record that Tolerated reads. The caller holds the store's lock.
func (r Region) Tolerate(limits []Limit) error {
	bytes := map[gpu.UUID]uint64{}
	for _, limit := range limits {
		bytes[limit.GPU] = limit.Memory
	}
	return atomicfile.WriteJSON(r.Path(toleratedFile), bytes)
}
