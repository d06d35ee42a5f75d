package fence

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/inject"
	"github.com/gpufence/gpufence/internal/library"
	"github.com/gpufence/gpufence/internal/placement"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
)

const (
	commandPrefix  = "run-" // of its ID
	cudaDevicesEnv = "CUDA_VISIBLE_DEVICES"
	notInPreload   = " :$" // the loader splits at the first two and expands the last
	// settleTime covers the moment between making a command's region and locking it.
	settleTime = time.Minute
)

// Command is a fence around a command that runs outside any container.
type Command struct {
	Admission
	LeftOut []error // why some GPUs have no budget
	store   region.Store
	lock    *os.File // held for as long as this process is there to clean up
}

// AdmitCommand fences a command on the GPUs that it asks for, or else on every one. env is the command's environment.
func (f *Fencer) AdmitCommand(ctx context.Context, name string, req request.Request, env []string) (*Command, error) {
	command, err := f.admitCommand(ctx, name, req.WholeIfUnsized(), env)
	if err != nil {
		return nil, cmp.Or(req.DevicesSource, req.Source).Wrap(err)
	}
	return command, nil
}

func (f *Fencer) admitCommand(ctx context.Context, name string, req request.Request, env []string) (*Command, error) {
	_, err := os.Stat(filepath.Join(region.MountDir, region.LimitsFile))
	if err == nil || inject.Getenv(env, region.Env) != "" {
		return nil, errors.New("this process is already fenced, and fences do not nest; change the outer limit instead")
	}
	// The ID is a secret: anyone who knows it can reach the ledger, as the command must after setuid.
	owner := region.Owner{ID: commandPrefix + strings.ToLower(rand.Text()), Name: name, Adapter: region.CommandAdapter, Origins: region.OriginsOf(req)}
	if strings.ContainsAny(f.Store.Region(owner.ID).Dir, notInPreload) {
		return nil, fmt.Errorf("LD_PRELOAD cannot hold a path under %q; choose a state directory with no space, colon or $", f.config.StateDir)
	}
	if err := inject.CheckStacking(nil, env); err != nil {
		return nil, err
	}
	devices, err := f.gpus(ctx, placement.Everything)
	if err != nil {
		return nil, err
	}
	lib, err := library.Load(f.config.Library)
	if err != nil {
		return nil, err
	}
	if err := library.CheckExecutable(lib.Path); err != nil {
		return nil, err
	}

	p, leftOut := placed{devices: devices}, []error(nil)
	if !req.Devices.IsNone() {
		p, err = f.placeCommand(ctx, owner, req, devices, env)
	} else {
		f.collectCommands() // as placement does
		if p.limits, leftOut, err = placement.LimitsWherePossible(req, devices); err == nil {
			p.region, err = f.Store.Create(owner, p.limits, f.config.Policy())
		}
	}
	if err != nil {
		return nil, err
	}
	made, limits := p.region, p.limits
	// The library's own path outlasts the region, so a straggler is refused and not unfenced. The
	// link is for a path that LD_PRELOAD cannot hold.
	link := made.Path(library.Name)
	fence := inject.Fence{Region: made, Limits: limits, Library: lib.Path}
	if strings.ContainsAny(lib.Path, notInPreload) {
		fence.Library = link
	}
	lock, err := lockRegion(made)
	if err == nil {
		err = errors.Join(os.Symlink(lib.Path, link), os.Chmod(made.Dir, 0o711))
	}
	if err != nil {
		_ = lock.Close()
		return nil, errors.Join(err, f.Store.Remove(made))
	}
	edits := fence.Command(env)
	if !req.Devices.IsNone() {
		edits.Env = append(edits.Env, cudaDevicesEnv+"="+inject.UUIDs(p.devices))
	}
	return &Command{Admission{made, limits, edits}, leftOut, f.Store, lock}, nil
}

// placeCommand keeps auto to the GPUs that a batch system, or the user, has left visible.
func (f *Fencer) placeCommand(ctx context.Context, owner region.Owner, req request.Request, devices []gpu.Device, env []string) (p placed, err error) {
	if visible := inject.Getenv(env, cudaDevicesEnv); visible != "" && req.Devices.Auto {
		if devices, err = placement.Named(strings.Split(strings.ReplaceAll(visible, " ", ""), ",")).Select(devices); err != nil {
			return p, fmt.Errorf("%s=%.120q names what is no whole GPU of this machine; unset it, or use indices or whole UUIDs", cudaDevicesEnv, visible)
		}
	}
	status, _ := os.ReadFile("/proc/self/status") // a preference is no reason to fail
	_, rest, _ := strings.Cut(string(status), "\nCpus_allowed_list:")
	cpus, _, _ := strings.Cut(rest, "\n")
	return f.place(ctx, owner, req, devices, cpus)
}

// Release removes the command's region. If the command left a process running, the
// region stays for a later AdmitCommand to collect.
func (c *Command) Release() error {
	defer c.lock.Close()
	return removeIfIdle(c.store, c.Region)
}

func removeIfIdle(store region.Store, r region.Region) error {
	if usage, err := r.Usage(); err == nil && usage.Processes > 0 || isNamedByAProcess(r) {
		return nil
	}
	_, err := store.Retire(r)
	return err
}

// isNamedByAProcess finds background jobs that have yet to use the GPU.
func isNamedByAProcess(r region.Region) bool {
	setting := []byte(region.Env + "=" + r.Dir + "\x00")
	paths, _ := filepath.Glob("/proc/[0-9]*/environ") // the pattern is valid
	return slices.ContainsFunc(paths, func(path string) bool {
		environ, _ := os.ReadFile(path) // other users' processes are none of ours
		return bytes.Contains(environ, setting)
	})
}

func lockRegion(r region.Region) (*os.File, error) {
	return region.LockDir(r.Dir, unix.LOCK_EX|unix.LOCK_NB)
}

// collectCommands removes what killed runs left. A failure here is no reason to refuse this one.
func (f *Fencer) collectCommands() {
	_ = f.Store.RemoveScratch()
	regions, _ := f.Store.List()
	for _, r := range regions {
		if !strings.HasPrefix(filepath.Base(r.Dir), commandPrefix) {
			continue
		}
		if owner, err := r.Owner(); err != nil || owner.Adapter != region.CommandAdapter || isSettling(r) {
			continue
		}
		if lock, err := lockRegion(r); err == nil {
			_ = removeIfIdle(f.Store, r)
			_ = lock.Close()
		}
	}
}

// isSettling reports whether a new region may still be waiting for its lock, which precedes its link.
func isSettling(r region.Region) bool {
	if _, err := os.Lstat(r.Path(library.Name)); err == nil {
		return false
	}
	info, err := os.Stat(r.Dir)
	return err != nil || time.Since(info.ModTime()) < settleTime
}
