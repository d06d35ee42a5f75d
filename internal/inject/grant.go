package inject

import (
	"bytes"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	format "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpufence/gpufence/internal/gpu"
)

// VisibleDevicesEnv names a container's GPUs to NVIDIA's runtime.
const VisibleDevicesEnv = "NVIDIA_VISIBLE_DEVICES"

const (
	nvidiaVendor = "nvidia.com"
	nvidiaKind   = nvidiaVendor + "/gpu"
)

// Grant gives a container its GPUs.
type Grant struct {
	Names []string // NVIDIA's CDI devices
	// Edits is an empty spec with those devices applied. It is nil, and Problem says why, where this
	// process cannot see the host's device nodes; then only a runtime can apply them.
	Edits   *specs.Spec
	Problem error
}

// Catalog is NVIDIA's CDI specs.
type Catalog struct {
	dirs   []string
	specs  []*cdi.Spec // those that count most come last
	broken error
}

// ReadCatalog reads the specs in some directories. Unlike the CDI library's cache it parses only
// NVIDIA's: the device plugin's own has a thousand devices.
func ReadCatalog(dirs []string) *Catalog {
	c := &Catalog{dirs: dirs}
	for priority, dir := range dirs {
		entries, _ := os.ReadDir(dir) // most machines have only one of them
		for _, entry := range entries {
			file := filepath.Join(dir, entry.Name())
			if ext := filepath.Ext(file); ext != ".json" && ext != ".yaml" {
				continue
			}
			if content, err := os.ReadFile(file); err == nil && !bytes.Contains(content, []byte(nvidiaVendor)) {
				continue
			}
			if spec, err := cdi.ReadSpec(file, priority); err != nil {
				c.broken = err
			} else if spec.Kind == nvidiaKind {
				c.specs = append(c.specs, spec)
			}
		}
	}
	return c
}

// Find returns NVIDIA's CDI device for a GPU. It must hold the GPU's node, as a spec written before
// the cards were numbered anew does not.
func (c *Catalog) Find(device gpu.Device) (*cdi.Device, error) {
	isItsNode := func(n *format.DeviceNode) bool { return path.Base(n.Path) == "nvidia"+strconv.Itoa(device.Minor) }
	for _, spec := range slices.Backward(c.specs) {
		for _, name := range []string{device.UUID.String(), strconv.Itoa(device.Index)} {
			if found := spec.GetDevice(name); found != nil && slices.ContainsFunc(found.ContainerEdits.DeviceNodes, isItsNode) {
				return found, nil
			}
		}
	}
	if c.broken != nil {
		return nil, fmt.Errorf("%w; run nvidia-ctk cdi generate", c.broken)
	}
	return nil, fmt.Errorf("no CDI spec in %q has it as a device of %s; run nvidia-ctk cdi generate, or set cdiSpecDirs", c.dirs, nvidiaKind)
}

// Grant adds GPUs to the edits that fence them. user is the container's, who is to own the nodes.
func (c *Catalog) Grant(edits Edits, devices []gpu.Device, user specs.User) (Edits, error) {
	grant := &Grant{Edits: &specs.Spec{Process: &specs.Process{User: specs.User{UID: user.UID, GID: user.GID}}}}
	var (
		theirs cdi.ContainerEdits
		seen   []*cdi.Spec
	)
	for _, device := range devices {
		found, err := c.Find(device)
		if err != nil {
			return Edits{}, fmt.Errorf("%s: %w", device, err)
		}
		if spec := found.GetSpec(); !slices.Contains(seen, spec) {
			seen = append(seen, spec)
			theirs.Append(&cdi.ContainerEdits{ContainerEdits: &spec.ContainerEdits})
		}
		theirs.Append(&cdi.ContainerEdits{ContainerEdits: &found.ContainerEdits})
		grant.Names = append(grant.Names, found.GetQualifiedName())
	}
	edits.Grant, edits.Env = grant, append(edits.Env, VisibleDevicesEnv+"="+UUIDs(devices))
	if grant.Problem = theirs.Apply(grant.Edits); grant.Problem != nil {
		grant.Edits = nil
	}
	for _, entry := range slices.Backward(theirs.Env) {
		if name, _, _ := strings.Cut(entry, "="); !slices.ContainsFunc(edits.Env, func(set string) bool { return strings.HasPrefix(set, name+"=") }) {
			edits.Env = append(edits.Env, entry)
		}
	}
	return edits, nil
}

// UUIDs lists GPUs as NVIDIA's variables do.
func UUIDs(devices []gpu.Device) string {
	names := make([]string, len(devices))
	for i, device := range devices {
		names[i] = device.UUID.String()
	}
	return strings.Join(names, ",")
}
