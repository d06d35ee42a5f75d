package install

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
)

var (
	crioNRI       = key{"crio", "nri"}
	crioValidator = crioNRI.With("default_validator")
	crioRequired  = crioValidator.With("nri_validator_required_plugins")
)

// loadCRIO leaves out our drop-in. CRI-O reads every file under the directory, whatever its name.
func (p *planner) loadCRIO() (layers, error) {
	paths := []string{p.RuntimeConfig}
	err := fs.WalkDir(p.root, p.RuntimeConfig+".d", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && !p.owns(path) {
			paths = append(paths, path)
		}
		return err
	})
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return p.root.load(paths...)
}

func (p *planner) installCRIO() error {
	found, err := p.loadCRIO()
	if err != nil {
		return err
	}
	settings, err := found.specDirs(key{"crio", "runtime", "cdi_spec_dirs"})
	if err != nil {
		return err
	}
	p.NRI = true
	settings = append(settings, setting{key: crioNRI.With("enable_nri"), value: true})
	if p.requiresPlugin() {
		more, note, err := found.validator(crioValidator.With("nri_enable_default_validator"), crioRequired,
			crioValidator.With("nri_validator_tolerate_missing_plugins_annotation"))
		if err != nil {
			return err
		}
		settings = append(settings, more...)
		p.note(note + "\nCRI-O before 1.34 ignores the requirement.")
	}
	ours, err := p.lastDropIn(found, settings)
	if err != nil {
		return err
	}
	p.noteSocket(found, crioNRI.With("nri_listen"), crioNRI.With("nri_disable_connections"))
	crio, err := p.findBinary()
	if err != nil {
		return err
	}
	if crio != nil {
		check := func(dir string, _ []string) error {
			_, err := crio.run(nil, "--config", os.DevNull, "--config-dir", dir, "config")
			return err
		}
		if err := withCopies(append(found, ours), check); err != nil {
			return fmt.Errorf("crio rejects the configuration: %w; correct it, or skip this check with --binary %s", err, noBinary)
		}
	}
	return p.create(ours.path, ours.content)
}

// lastDropIn makes our file for the directory beside a runtime's configuration, where names decide
// the order.
func (p *planner) lastDropIn(found layers, settings []setting) (layer, error) {
	path := p.RuntimeConfig + ".d/zz-gpufence.conf"
	later := slices.DeleteFunc(slices.Clone(found), func(l layer) bool { return l.path <= path || l.path == podmanDefaults })
	for _, s := range settings {
		if l, value := later.last(s.key); value != nil && !s.isMetBy(value) {
			return layer{}, s.overriddenBy(l)
		}
	}
	return p.root.parse(path, dropIn(settings))
}

func (p *planner) uninstallCRIO() error {
	if found, err := p.loadCRIO(); err == nil { // the operator's mistakes are no reason to stay
		p.note(found.stillRequired(crioRequired))
	}
	return nil
}

// noteSocket points out NRI settings that would keep the plugin from connecting.
func (p *planner) noteSocket(found layers, socket, closed key) {
	settings, _ := p.root.Settings(p.Config) // findHook has reported any error
	if l, value := found.last(closed); value == true {
		p.note(l.at(closed) + " admits only plugins that the runtime launches. Link gpufence-nri as /opt/nri/plugins/90-gpufence instead of running the service.")
	} else if l, value := found.last(socket); value != nil && value != "" && !sameSocket(fmt.Sprint(value), settings.NRISocket) {
		p.note(fmt.Sprintf("%s moves the NRI socket. Put nriSocket: %q in gpufence's configuration.", l.at(socket), value))
	}
}

func sameSocket(a, b string) bool { return a == b || "/var"+a == b || a == "/var"+b }
