package inject

import (
	"fmt"
	"path"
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

const nvidiaKind = "nvidia.com/gpu"

// Grant gives a container its GPUs.
type Grant struct {
	Names []string // NVIDIA's CDI devices
	// Edits is an empty spec with those devices applied. It is nil, and Problem says why, where this
	// process cannot see the host's device nodes; then only a runtime can apply them.
	Edits   *specs.Spec
	Problem error
}

// Catalog is the machine's CDI specs.
type Catalog struct {
	dirs  []string
	cache *cdi.Cache
}

// ReadCatalog reads the specs in some directories. It passes over those that are broken.
func ReadCatalog(dirs []string) (Catalog, error) {
	cache, err := cdi.NewCache(cdi.WithSpecDirs(dirs...), cdi.WithAutoRefresh(false))
	return Catalog{dirs, cache}, err
}

// Name returns NVIDIA's CDI device for a GPU. It must hold the GPU's node, as a spec written before
// the cards were numbered anew does not.
func (c Catalog) Name(device gpu.Device) (string, error) {
	node := "nvidia" + strconv.Itoa(device.Minor)
	for _, name := range []string{device.UUID.String(), strconv.Itoa(device.Index)} {
		found := c.cache.GetDevice(nvidiaKind + "=" + name)
		if found != nil && slices.ContainsFunc(found.ContainerEdits.DeviceNodes, func(n *format.DeviceNode) bool { return path.Base(n.Path) == node }) {
			return found.GetQualifiedName(), nil
		}
	}
	return "", fmt.Errorf("no CDI spec in %q has it as a device of %s; run nvidia-ctk cdi generate, or set cdiSpecDirs", c.dirs, nvidiaKind)
}

// Grant adds GPUs to the edits that fence them. user is the container's, who is to own the nodes.
func (c Catalog) Grant(edits Edits, devices []gpu.Device, user specs.User) (Edits, error) {
	grant := &Grant{Edits: &specs.Spec{Process: &specs.Process{User: specs.User{UID: user.UID, GID: user.GID}}}}
	for _, device := range devices {
		name, err := c.Name(device)
		if err != nil {
			return Edits{}, fmt.Errorf("%s: %w", device, err)
		}
		grant.Names = append(grant.Names, name)
	}
	edits.Grant, edits.Env = grant, append(edits.Env, VisibleDevicesEnv+"="+UUIDs(devices))
	if _, grant.Problem = c.cache.InjectDevices(grant.Edits, grant.Names...); grant.Problem != nil {
		grant.Edits = nil
		return edits, nil
	}
	for _, entry := range grant.Edits.Process.Env {
		if name, _, _ := strings.Cut(entry, "="); Getenv(edits.Env, name) == "" {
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
