package request

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// The annotation keys.
const (
	MemoryKey    = "memory." + domain
	ComputeKey   = "compute." + domain
	MilligpuKey  = "milligpu." + domain
	DevicesKey   = "devices." + domain
	InjectionKey = "injection." + domain

	domain         = "gpufence.io"
	containerScope = "container."
)

var keys = []string{MemoryKey, ComputeKey, MilligpuKey, DevicesKey, InjectionKey}

// Annotations are the annotations that bear on one container.
type Annotations struct {
	Name      string // the container's, within its pod
	Container map[string]string
	Pod       map[string]string
}

// Request resolves each key on its own. The container's annotations come before the pod's, and
// within each KEY/container.NAME comes before KEY/pod, which comes before KEY.
func (a Annotations) Request() (Request, error) {
	if err := cmp.Or(checkKeys(a.Container), checkKeys(a.Pod)); err != nil {
		return Request{}, err
	}
	request, err := Sources{Memory: a.lookup(MemoryKey), Compute: a.lookup(ComputeKey), Milligpu: a.lookup(MilligpuKey), Devices: a.lookup(DevicesKey)}.Request()
	if err != nil {
		return Request{}, err
	}
	if source := request.DevicesSource; source.Key != "" && !source.Aimed {
		return Request{}, source.Wrap(fmt.Errorf("this would give a GPU to every container of the pod; write %s/%sNAME, or annotate the one container", DevicesKey, containerScope))
	}
	if source := a.lookup(InjectionKey); source.Key != "" {
		if request.Injection, err = ParseInjection(source.Value); err != nil {
			return Request{}, source.Wrap(err)
		}
	}
	return request, nil
}

func (a Annotations) lookup(key string) Source {
	named := key + "/" + containerScope + a.Name
	for level, annotations := range []map[string]string{a.Container, a.Pod} {
		for _, scoped := range []string{named, key + "/pod", key} {
			value, ok := annotations[scoped]
			own := level == 0
			// Some runtimes copy a pod's annotations to each of its containers.
			if podValue, inPod := a.Pod[scoped]; ok && (!own || !inPod || value != podValue) {
				return Source{Key: scoped, Value: value, Aimed: scoped == named || own}
			}
		}
	}
	return Source{}
}

// checkKeys refuses keys of ours that nothing would read: a typo must not leave a container unfenced.
func checkKeys(annotations map[string]string) error {
	for _, key := range slices.Sorted(maps.Keys(annotations)) {
		if err := checkKey(key); err != nil {
			return Source{Key: key, Value: annotations[key]}.Wrap(err)
		}
	}
	return nil
}

func checkKey(key string) error {
	base, scope, scoped := strings.Cut(key, "/")
	folded := strings.ToLower(strings.TrimSpace(base))
	if folded != domain && !strings.HasSuffix(folded, "."+domain) {
		return nil
	}
	if !slices.Contains(keys, base) {
		for _, meant := range []string{folded, strings.ToLower(scope) + "." + domain} {
			if slices.Contains(keys, meant) {
				return fmt.Errorf("unknown key; write %s", meant)
			}
		}
		return fmt.Errorf("unknown key; remove it or use one that this version reads: %s", strings.Join(keys, ", "))
	}
	name, isContainer := strings.CutPrefix(scope, containerScope)
	if scoped && scope != "pod" && (!isContainer || name == "") {
		return fmt.Errorf("unknown scope; write %s, %[1]s/pod or %[1]s/%sNAME", base, containerScope)
	}
	return nil
}
