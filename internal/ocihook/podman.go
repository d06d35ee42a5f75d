package ocihook

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpufence/gpufence/internal/fence"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
)

// Precreate reads a spec and writes it with its fence. A refusal is written into the spec too, so an
// error means that the input was no spec.
func (h *Hooks) Precreate(ctx context.Context, stdin io.Reader, stdout io.Writer) error {
	spec, content, err := readSpec(stdin)
	if err != nil {
		return err
	}
	id, result := podmanID(spec), &document{content: content}
	if err := h.verdict(id, h.precreate(ctx, id, spec, result)); err != nil {
		fmt.Fprintf(h.Stderr, "%s: %v\n", Name, err)
		result = &document{content: content}
		if result.addMounts(refusal(err)); result.err != nil {
			return result.err
		}
	}
	_, err = stdout.Write(result.content)
	return err
}

func (h *Hooks) precreate(ctx context.Context, id string, spec *specs.Spec, result *document) error {
	req, bad := podmanRequest(spec.Annotations)
	c := containerOf(spec, region.Owner{ID: id, Name: id[:min(len(id), 12)], Adapter: podmanAdapter}, req)
	asks := bad != nil || c.WantsFence()
	if !asks && !slices.ContainsFunc(c.Env, isHAMis) {
		return nil
	}
	if err := cmp.Or(h.open(), bad); err != nil && asks {
		return err
	} else if err != nil { // nobody can tell whether its variables were meant for us
		h.warn(id, "not fenced", err)
		return nil
	}
	req, err := c.Complete(h.settings.Compat, request.Annotations{})
	if c.Request = req; err != nil || !c.WantsFence() {
		return err
	}
	if id == "" {
		return req.Source.Wrap(errors.New("the spec names no podman container; use a CDI device such as gpufence.io/memory=4Gi"))
	}
	if r, ok := mountedRegion(spec, id); ok { // the hook is installed twice
		return h.fencer.Lower(ctx, r, req)
	}
	return h.admit(ctx, spec, c, func(admission *fence.Admission) error {
		fenced := *result
		fenced.addGrant(admission.Edits.Grant)
		fenced.addMounts(admission.Edits.Mounts...)
		fenced.setEnv(admission.Edits.Env)
		fenced.addHook("createRuntime", Program{Path: h.Program.Path}.Hook(Created, admission.Region.Dir))
		// podman runs no poststop of its own for a container that fails to start.
		if fenced.addHook("poststop", h.Program.Hook(Poststop)); fenced.err == nil {
			*result = fenced
		}
		return fenced.err
	})
}

func isHAMis(variable string) bool {
	return strings.HasPrefix(variable, request.HAMiMemory) || strings.HasPrefix(variable, request.HAMiCompute)
}

// Created notes a container's first process in its region, so that its end can be told without poststop.
func (h *Hooks) Created(ctx context.Context, stdin io.Reader, dir string) error {
	state, err := readState(stdin)
	if err != nil {
		return err
	}
	r := region.Region{Dir: dir}
	owner, err := r.Owner()
	if err == nil {
		var lock *os.File
		if lock, err = r.Store().Lock(ctx); err != nil {
			return err
		}
		defer lock.Close()
		owner, err = r.Owner() // as it is under the lock
	}
	if err == nil && owner.ID != state.ID {
		err = fmt.Errorf("%q is another container's", dir)
	}
	if err == nil {
		owner.Init, err = region.FindProcess(state.Pid)
	}
	if err != nil {
		return fmt.Errorf("find the container's region: %w; start the container again", err)
	}
	return r.SetOwner(owner)
}

// podmanRequest takes KEY/pod as a pod's annotation, which passes over containers that have no GPU.
func podmanRequest(annotations map[string]string) (request.Request, error) {
	scoped := request.Annotations{Container: map[string]string{}, Pod: map[string]string{}}
	for _, key := range slices.Sorted(maps.Keys(annotations)) {
		switch base, scope, _ := strings.Cut(key, "/"); {
		case scope == "pod":
			scoped.Pod[key] = annotations[key]
		case strings.HasPrefix(scope, "container.") && strings.HasSuffix(base, ".gpufence.io"):
			return request.Request{}, request.Source{Key: key, Value: annotations[key]}.Wrap(
				errors.New("podman tells hooks no container names; annotate the container itself, without /container.NAME"))
		default:
			scoped.Container[key] = annotations[key]
		}
	}
	return scoped.Request()
}

var (
	idInMount  = regexp.MustCompile(`/([0-9a-f]{64})/userdata/(?:\.containerenv|hostname)$`)
	idInCgroup = regexp.MustCompile(`libpod(?:-payload)?[-:]([0-9a-f]{64})$`)
)

// podmanID finds the container's ID, which precreate is not given. A container can lack any of these
// places. Its other files, such as /etc/hosts, may be its pod's.
func podmanID(spec *specs.Spec) string {
	if spec.Linux != nil {
		if match := idInCgroup.FindStringSubmatch(spec.Linux.CgroupsPath); match != nil {
			return match[1]
		}
	}
	for _, mount := range spec.Mounts {
		if match := idInMount.FindStringSubmatch(mount.Source); match != nil && (mount.Destination == "/run/.containerenv" || mount.Destination == "/etc/hostname") {
			return match[1]
		}
	}
	return ""
}

// refusal is a mount that cannot succeed. podman drops a hook's standard error, but shows the runtime's
// complaint about this path. With no .. in it, nothing that a user wrote can lead out of /dev/null.
func refusal(cause error) specs.Mount {
	text := strings.NewReplacer("/..", "/ ..", `"`, "'", "\n", "; ", "\x00", "").Replace(cause.Error())
	return specs.Mount{
		Type: "bind", Source: fmt.Sprintf("/dev/null/gpufence refused: %.1000s", text),
		Destination: region.MountDir + "/refused", Options: []string{"bind"},
	}
}
