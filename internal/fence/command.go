package fence

import (
	"bytes"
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

	"github.com/gpufence/gpufence/internal/inject"
	"github.com/gpufence/gpufence/internal/library"
	"github.com/gpufence/gpufence/internal/placement"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
)

const (
	commandAdapter = "run"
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

// AdmitCommand fences a command on every GPU of the machine. env is the command's environment.
func (f *Fencer) AdmitCommand(ctx context.Context, name string, req request.Request, env []string) (*Command, error) {
	command, err := f.admitCommand(ctx, name, req, env)
	if err != nil {
		return nil, req.Source.Wrap(err)
	}
	return command, nil
}

func (f *Fencer) admitCommand(ctx context.Context, name string, req request.Request, env []string) (*Command, error) {
	_, err := os.Stat(filepath.Join(region.MountDir, region.LimitsFile))
	if err == nil || inject.Getenv(env, region.Env) != "" {
		return nil, errors.New("this process is already fenced, and fences do not nest; change the outer limit instead")
	}
	// The ID is a secret: anyone who knows it can reach the ledger, as the command must after setuid.
	owner := region.Owner{ID: "run-" + strings.ToLower(rand.Text()), Name: name, Adapter: commandAdapter, Origins: originsOf(req)}
	if strings.ContainsAny(f.Store.Region(owner.ID).Dir, notInPreload) {
		return nil, fmt.Errorf("LD_PRELOAD cannot hold a path under %q; choose a state directory with no space, colon or $", f.config.StateDir)
	}
	devices, err := f.gpus(ctx, placement.Everything)
	if err != nil {
		return nil, err
	}
	limits, leftOut, err := placement.LimitsWherePossible(req, devices)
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
	f.collectCommands()

	made, err := f.Store.Create(owner, limits, f.config.Policy())
	if err != nil {
		return nil, err
	}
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
	return &Command{Admission{made, limits, fence.Command(env)}, leftOut, f.Store, lock}, nil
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
	return store.Remove(r)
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
		if owner, err := r.Owner(); err != nil || owner.Adapter != commandAdapter || isSettling(r) {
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
