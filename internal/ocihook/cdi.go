package ocihook

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"path"
	"path/filepath"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpufence/gpufence/internal/fence"
	"github.com/gpufence/gpufence/internal/inject"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
	"github.com/gpufence/gpufence/internal/rootfs"
)

// CDIAdmit fences a container that is being created, by an annotation given as KEY=VALUE. If it has a
// fence already, from another adapter or another device, that one is lowered.
func (h *Hooks) CDIAdmit(ctx context.Context, stdin io.Reader, annotation string) error {
	state, err := readState(stdin)
	if err != nil {
		return err
	}
	if err := h.open(); err != nil {
		return err
	}
	return h.verdict(state.ID, h.cdiAdmit(ctx, state, annotation))
}

func (h *Hooks) cdiAdmit(ctx context.Context, state specs.State, annotation string) error {
	req, err := cdiRequest(annotation)
	if err != nil {
		return err
	}
	state.Bundle = bundleOf(state)
	spec, err := readBundle(state)
	if err != nil {
		return err
	}
	first, err := region.FindProcess(state.Pid)
	if err != nil {
		return fmt.Errorf("%w; run %s as a createRuntime hook", err, CDIAdmit)
	}
	req.Granted = req.Source.Key == grantKey && isInPod(spec.Annotations)
	if r, ok := mountedRegion(spec, state.ID); ok {
		return h.fencer.Lower(ctx, r, req)
	}
	owner := region.Owner{ID: cdiID(state), Name: displayName(state.ID, spec.Annotations), Adapter: cdiAdapter, Init: first}
	own := h.fencer.Store.Region(owner.ID)
	if found, err := own.Owner(); err == nil && found.Init == first {
		return h.fencer.Lower(ctx, own, req)
	}
	if err := inject.CheckStacking(spec.Mounts, nil); err != nil { // HAMi mounts a preload list too
		return req.Source.Wrap(err)
	}
	if slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return path.Clean(m.Destination) == inject.PreloadPath }) {
		return req.Source.Wrap(fmt.Errorf("the container mounts its own %s, which a CDI device needs; remove that mount", inject.PreloadPath))
	}
	root := spec.Root.Path
	if !filepath.IsAbs(root) {
		root = filepath.Join(state.Bundle, root)
	}
	return h.admit(ctx, spec, containerOf(spec, owner, req), func(admission *fence.Admission) error {
		return rootfs.Bind(state.Pid, root, admission.Edits.Mounts)
	})
}

// grantKey is the class of the CDI device that kubelet's grants arrive as.
const grantKey = "gpufence.io/milligpu"

func isInPod(annotations map[string]string) bool {
	return annotations["io.kubernetes.cri.container-name"] != "" || annotations["io.kubernetes.container.name"] != "" // containerd, CRI-O
}

// Ceiling returns the grant that a pod's container will be held to by its createRuntime hooks, if any.
func Ceiling(hooks []specs.Hook) (ceiling request.Request) {
	for _, hook := range hooks {
		if len(hook.Args) < 3 || hook.Args[0] != Name || hook.Args[1] != CDIAdmit {
			continue
		}
		req, err := cdiRequest(hook.Args[len(hook.Args)-1])
		if req.Granted = err == nil && req.Source.Key == grantKey; req.Granted && (!ceiling.Granted || req.Compute < ceiling.Compute) {
			ceiling = req
		}
	}
	return ceiling
}

// cdiRequest names the request as the user did, by its device.
func cdiRequest(annotation string) (request.Request, error) {
	key, value, _ := strings.Cut(annotation, "=")
	req, err := request.Annotations{Container: map[string]string{key: value}}.Request()
	if err == nil && req.IsEmpty() {
		err = request.Source{Key: key, Value: value}.Wrap(errors.New("this is no limit; write the CDI specs again with gpufence cdi generate"))
	}
	class, vendor, _ := strings.Cut(key, ".")
	req.Source.Key = vendor + "/" + class
	if req.MemorySource = req.Source; req.Compute != 0 {
		req.ComputeSource = req.Source
	}
	req.Injection = request.InjectFile // it is too late to change the environment
	return req, err
}

// cdiID tells apart containers of the same name in different runtimes, or namespaces of one.
func cdiID(state specs.State) string {
	sum := sha256.Sum256([]byte(filepath.Clean(state.Bundle)))
	return fmt.Sprintf("%s-%x", state.ID, sum[:6])
}

func displayName(id string, annotations map[string]string) string {
	const cri = "io.kubernetes.cri."
	if name := annotations[cri+"container-name"]; name != "" {
		return annotations[cri+"sandbox-namespace"] + "/" + annotations[cri+"sandbox-name"] + "/" + name
	}
	if len(id) == 2*sha256.Size {
		id = id[:12]
	}
	return cmp.Or(annotations["nerdctl/name"], id)
}
