package region

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/gpufence/gpufence/internal/request"
)

const ownerFile = "owner.json"

// Owner says whose a region is. The container cannot see it.
type Owner struct {
	ID      string         `json:"id"`
	Name    string         `json:"name"` // for people: namespace/pod/container, or a command
	Adapter string         `json:"adapter"`
	Runtime string         `json:"runtime,omitempty"` // tells apart runtimes that share an adapter
	Cgroup  string         `json:"cgroup,omitempty"`  // as in the OCI spec
	Source  request.Source `json:"source"`
	Init    Process        `json:"init,omitzero"` // for adapters that have no daemon to ask
}

// Owner reads whose the region is.
func (r Region) Owner() (Owner, error) {
	var owner Owner
	content, err := os.ReadFile(r.Path(ownerFile))
	if err != nil {
		return Owner{}, err
	}
	if err := json.Unmarshal(content, &owner); err != nil {
		return Owner{}, fmt.Errorf("read %q: %w", r.Path(ownerFile), err)
	}
	return owner, nil
}

// SetOwner replaces the region's owner in one step.
func (r Region) SetOwner(owner Owner) error {
	notes, err := json.Marshal(owner)
	if err != nil {
		return err
	}
	next := r.Path(ownerFile + ".new")
	if err := writeFile(next, notes, 0o600); err != nil {
		return err
	}
	return os.Rename(next, r.Path(ownerFile))
}
