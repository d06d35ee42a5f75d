package ocihook

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/fence"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
)

const (
	podmanAdapter = "podman"
	cdiAdapter    = "cdi"
)

// Hooks are the program's commands. Each process runs one.
type Hooks struct {
	Program Program   // this one
	Stderr  io.Writer // for what fails nothing

	settings config.Config
	fencer   *fence.Fencer
}

// open is left until a container needs it: a broken configuration fails only those that ask.
func (h *Hooks) open() error {
	settings, err := config.Load(h.Program.Config)
	if err != nil {
		return err
	}
	h.settings = settings
	// NVML is left open, since the process is about to end.
	node := sync.OnceValue(func() *gpu.Node { return gpu.NewNode(settings.NVMLLibrary) })
	if h.fencer, err = fence.New(settings, func(ctx context.Context) ([]gpu.Device, error) { return node().Devices(ctx) }); err != nil {
		return err
	}
	h.fencer.Use = func(ctx context.Context, uuid gpu.UUID) (gpu.Use, error) { return node().Use(ctx, uuid) }
	h.fencer.Warn = func(owner region.Owner, err error) { h.warn(owner.ID, "passed over a GPU", err) }
	return nil
}

// verdict returns the error that is to fail a container, which in audit mode is none.
func (h *Hooks) verdict(container string, err error) error {
	switch {
	case err == nil:
	case h.settings.Mode == config.Audit:
		h.warn(container, "would have refused", err)
		return nil
	default:
		h.log(container, "refused", err)
	}
	return err
}

// collecting looks for orphans while NVML starts, and returns the function that waits for that.
func (h *Hooks) collecting() (wait func()) {
	done := make(chan error, 1)
	go func() { done <- h.fencer.Collect(podmanAdapter, cdiAdapter) }()
	return func() {
		if err := <-done; err != nil {
			h.warn("", "cannot collect orphans", err)
		}
	}
}

// Poststop releases the container whose state it reads, and any that were never released.
func (h *Hooks) Poststop(stdin io.Reader) error {
	state, err := readState(stdin)
	if err != nil {
		return err
	}
	if err := h.open(); err != nil {
		return err
	}
	err = errors.Join(h.fencer.ReleaseFor(podmanAdapter, state.ID), h.fencer.ReleaseFor(cdiAdapter, cdiID(state)))
	h.collecting()()
	return err
}

func containerOf(spec *specs.Spec, owner region.Owner, req request.Request) fence.Container {
	c := fence.Container{Owner: owner, Request: req, Mounts: spec.Mounts}
	if spec.Process != nil {
		c.Env, c.User = spec.Process.Env, spec.Process.User
	}
	if spec.Linux != nil {
		c.Devices, c.Owner.Cgroup = spec.Linux.Devices, spec.Linux.CgroupsPath
		if resources := spec.Linux.Resources; resources != nil && resources.CPU != nil {
			c.CPUs = resources.CPU.Cpus
		}
	}
	return c
}

// isNeverReused is true of the IDs that podman and Docker make up. With ctr, an ID is a name that can come again.
func isNeverReused(id string) bool {
	return len(id)-len(strings.TrimLeft(id, "0123456789abcdef")) == 2*sha256.Size
}

// admit replaces the region of an earlier start, and leaves none if apply fails.
func (h *Hooks) admit(ctx context.Context, spec *specs.Spec, c fence.Container, apply func(*fence.Admission) error) error {
	if err := h.fencer.ReleaseFor(c.Owner.Adapter, c.Owner.ID); err != nil {
		return err
	}
	if isNeverReused(c.Owner.ID) {
		c.Request = h.fencer.Resume(c.Owner.ID, c.Request)
	}
	if wait := h.collecting(); c.Request.Devices.IsNone() {
		defer wait()
	} else {
		wait() // an orphan's reservation may be in the way
	}
	admission, err := h.fencer.Admit(ctx, c)
	if admission == nil {
		return err
	}
	if err = relabel(spec, admission); err == nil {
		err = apply(admission)
	}
	if err != nil {
		return c.Request.Source.Wrap(errors.Join(err, h.fencer.Store.Remove(admission.Region)))
	}
	return nil
}

// mountedRegion returns the region that another adapter gave a container. It may be in another state
// directory, so it must prove to be this container's: a user can mount anything there.
func mountedRegion(spec *specs.Spec, id string) (region.Region, bool) {
	for _, mount := range slices.Backward(spec.Mounts) {
		if path.Clean(mount.Destination) != path.Join(region.MountDir, region.LimitsFile) {
			continue
		}
		r := region.Region{Dir: filepath.Dir(mount.Source)}
		if mount.Source != r.Path(region.LimitsFile) || !region.Owns(r.Dir) {
			break
		}
		owner, err := r.Owner()
		return r, err == nil && owner.ID == id
	}
	return region.Region{}, false
}

func (h *Hooks) warn(container, what string, err error) {
	fmt.Fprintf(h.Stderr, "%s: %s: %v\n", Name, what, err)
	h.log(container, what, err)
}

// log is for the operator, since runtimes keep little or nothing of what a hook prints.
func (h *Hooks) log(container, what string, cause error) {
	file, err := os.OpenFile(h.settings.LogFile, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil { // there is none, or it is another user's
		return
	}
	defer file.Close()
	log := logrus.New()
	log.SetOutput(file)
	if h.settings.LogFormat == "json" {
		log.SetFormatter(&logrus.JSONFormatter{})
	}
	log.WithError(cause).WithField("id", container).Warn(what)
}
