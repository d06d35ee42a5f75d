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
