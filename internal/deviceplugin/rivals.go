package deviceplugin

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
)

// checkpointName is where kubelet lists the healthy devices of every plugin.
const checkpointName = "kubelet_internal_checkpoint"

// rivalWatch reads the checkpoint again only when it has been replaced.
type rivalWatch struct {
	stamp  string
	rivals []string
}

// check returns an error that names the other resources which stand for our GPUs. The file is kubelet's
// own business, so one that cannot be read shows none.
func (w *rivalWatch) check(path, ours string, items []item) error {
	if stamp := stampOf(path); stamp != w.stamp {
		content, _ := os.ReadFile(path)
		w.stamp, w.rivals = stamp, rivalsIn(content, ours, items)
	}
	if len(w.rivals) == 0 {
		return nil
	}
	return fmt.Errorf("kubelet also offers %q; remove that plugin from this node, or set devicePlugin to false to only enforce", w.rivals)
}

func rivalsIn(checkpoint []byte, ours string, items []item) (rivals []string) {
	var file struct {
		Data struct{ RegisteredDevices map[string][]string }
	}
	if json.Unmarshal(checkpoint, &file) != nil {
		return nil
	}
	for resource, ids := range file.Data.RegisteredDevices {
		sells := func(it item) bool {
			uuid := it.UUID.String()
			return it.Problem == nil && slices.ContainsFunc(ids, func(id string) bool { return strings.Contains(id, uuid) })
		}
		if resource != ours && slices.ContainsFunc(items, sells) {
			rivals = append(rivals, resource)
		}
	}
	slices.Sort(rivals)
	return rivals
}
