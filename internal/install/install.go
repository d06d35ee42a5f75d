// Package install sets a container runtime up for gpufence, and takes that back. It restarts nothing.
package install

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/gpufence/gpufence/internal/cdi"
	"github.com/gpufence/gpufence/internal/ocihook"
)

// Runtimes are those that can be set up.
var Runtimes = []string{"containerd", "crio", "podman"}

var runtimes = map[string]struct {
	config             string
	install, uninstall func(*planner) error
}{
	"containerd": {"/etc/containerd/config.toml", (*planner).installContainerd, (*planner).uninstallContainerd},
	"crio":       {"/etc/crio/crio.conf", (*planner).installCRIO, (*planner).uninstallCRIO},
	"podman":     {"/etc/containers/containers.conf", (*planner).installPodman, func(*planner) error { return nil }},
}

// Choices are the operator's. One that is left out keeps its value from the last install. Paths are
// as the runtime sees them, without the root.
type Choices struct {
	RuntimeConfig string `toml:"runtime_config,omitempty"`
	Binary        string `toml:"binary,omitempty"` // the runtime's, or "none"
	Hook          string `toml:"hook,omitempty"`
	Config        string `toml:"config,omitempty"` // gpufence's own
	RequirePlugin *bool  `toml:"require_plugin,omitempty"`
}

// planner works out the files that a runtime should have.
type planner struct {
	Plan
	receipt // as it will be
	runtime string
	before  receipt
	others  map[string]receipt
	restart bool // the runtime's configuration changes
}

func newPlanner(root Root, runtime string, c Choices) (*planner, error) {
	if runtime = strings.ToLower(runtime); runtime == "cri-o" {
		runtime = "crio"
	}
	if !slices.Contains(Runtimes, runtime) {
		return nil, fmt.Errorf("unknown runtime %q; write one of %s", runtime, strings.Join(Runtimes, ", "))
	}
	for _, path := range []*string{&c.RuntimeConfig, &c.Binary, &c.Hook, &c.Config} {
		if *path == "" || path == &c.Binary && *path == noBinary {
			continue
		}
		if !filepath.IsAbs(*path) || !utf8.ValidString(*path) {
			return nil, fmt.Errorf("%q: write an absolute path in UTF-8, as the runtime will see it", *path)
		}
		*path = filepath.Clean(*path)
	}
	receipts, err := root.receipts()
	if err != nil {
		return nil, err
	}
	before := receipts[runtime]
	delete(receipts, runtime)
	c.RuntimeConfig = cmp.Or(c.RuntimeConfig, before.RuntimeConfig, runtimes[runtime].config)
	if before.RuntimeConfig != "" && c.RuntimeConfig != before.RuntimeConfig {
		return nil, fmt.Errorf("gpufence is installed in %q; first run gpufence uninstall %s, with no --runtime-config", before.RuntimeConfig, runtime)
	}
	c.Binary, c.Config, c.RequirePlugin = cmp.Or(c.Binary, before.Binary), cmp.Or(c.Config, before.Config), cmp.Or(c.RequirePlugin, before.RequirePlugin)
	return &planner{Plan: Plan{root: root}, receipt: receipt{Choices: c}, runtime: runtime, before: before, others: receipts}, nil
}

// Install plans an install, and has the runtime's own binary check the result.
func Install(root Root, runtime string, choices Choices) (*Plan, error) {
	p, err := newPlanner(root, runtime, choices)
	if err != nil {
		return nil, err
	}
	for _, step := range []func(*planner) error{(*planner).findHook, (*planner).addSpecs, runtimes[p.runtime].install, (*planner).removeUnused} {
		if err := step(p); err != nil {
			return nil, err
		}
	}
	content, err := p.encode()
	if err != nil {
		return nil, err
	}
	// The receipt is written first, so that uninstall can clear up after an install that was killed.
	rest := p.Changes
	p.Changes = nil
	if err := p.set(receiptPath(p.runtime), content); err != nil {
		return nil, err
	}
	p.Changes = append(p.Changes, rest...)
	p.noteRestart()
	if p.NRI && len(p.Changes) > 0 {
		p.note("Annotations need the plugin: systemctl enable --now gpufence-nri")
	}
	return &p.Plan, nil
}

// Uninstall plans the removal of what Install did.
func Uninstall(root Root, runtime string, choices Choices) (*Plan, error) {
	p, err := newPlanner(root, runtime, choices)
	if err != nil {
		return nil, err
	}
	if len(p.others) > 0 {
		p.Specs = p.before.Specs
	}
	for _, step := range []func(*planner) error{runtimes[p.runtime].uninstall, (*planner).removeUnused} {
		if err := step(p); err != nil {
			return nil, err
		}
	}
	if err := p.set(receiptPath(p.runtime), nil); err != nil {
		return nil, err
	}
	p.noteRestart()
	p.noteOtherSpecs()
	p.noteDependents()
	return &p.Plan, nil
}

func (p *planner) note(text string) {
	if text != "" {
		p.Notes = append(p.Notes, text)
	}
}

func (p *planner) noteRestart() {
	if p.restart && p.runtime != "podman" {
		p.note(fmt.Sprintf("%[1]s reads this when it next starts: systemctl restart %[1]s", p.runtime))
	}
}

func (p *planner) requiresPlugin() bool { return p.RequirePlugin != nil && *p.RequirePlugin }

// set plans for a file to have some content, or with nil to be gone.
func (p *planner) set(path string, content []byte) error {
	old, err := p.root.read(path)
	if err == nil && !same(old, content) {
		p.Changes = append(p.Changes, Change{path, old, content})
		p.restart = p.restart || filepath.Dir(path) != cdi.DefaultDir && filepath.Dir(path) != receiptDir
	}
	return err
}

// create plans a file of our own. It never takes over one that the operator made.
func (p *planner) create(path string, content []byte) error {
	old, err := p.root.read(path)
	if err != nil {
		return err
	}
	if old != nil && !p.owns(path) {
		if same(old, content) {
			return nil
		}
		return fmt.Errorf("%q is in the way, and gpufence install did not write it; move it", p.root.show(path))
	}
	p.Files = append(p.Files, path)
	return p.set(path, content)
}

func (p *planner) owns(path string) bool { return slices.Contains(p.before.Files, path) }

// removeUnused goes backwards, so that no file is ever left naming one that is gone.
func (p *planner) removeUnused() error {
	for _, path := range slices.Backward(slices.Concat(p.before.Specs, p.before.Files)) {
		if !slices.Contains(p.Files, path) && !slices.Contains(p.Specs, path) {
			if err := p.set(path, nil); err != nil {
				return err
			}
		}
	}
	return nil
}

// findHook insists on a hook that is there, since podman skips a missing one and fences nothing.
func (p *planner) findHook() error {
	if p.Hook == "" && p.root.IsProgram(p.before.Hook) {
		p.Hook = p.before.Hook
	}
	if self, err := os.Executable(); p.Hook == "" && err == nil {
		p.Hook = p.root.FindProgram(ocihook.Name, strings.TrimPrefix(filepath.Dir(self), strings.TrimSuffix(string(p.root), "/")))
	}
	if !p.root.IsProgram(p.Hook) {
		return fmt.Errorf("found no program %q under %q; install it with make install or the package, or give its path with --hook", cmp.Or(p.Hook, ocihook.Name), p.root)
	}
	_, err := p.root.Settings(p.Config)
	return err
}

func containsPath(paths []string, path string) bool {
	return slices.ContainsFunc(paths, func(p string) bool { return filepath.Clean(p) == path })
}
