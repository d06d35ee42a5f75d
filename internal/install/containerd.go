package install

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gpufence/gpufence/internal/tomledit"
)

const (
	nriPlugin        = "io.containerd.nri.v1.nri"
	criPlugin        = "io.containerd.grpc.v1.cri"
	criRuntimePlugin = "io.containerd.cri.v1.runtime" // has CRI's CDI keys from version 3 on
)

var (
	nriTable     = key{"plugins", nriPlugin}
	nriValidator = nriTable.With("default_validator")
	nriRequired  = nriValidator.With("required_plugins")
)

// containerd is a node's containerd, as it would be without us.
type containerd struct {
	*planner
	binary   *binary // nil if there is none
	release  int     // the oldest that it can be
	found    layers
	dumped   tomledit.Table // what the binary makes of the files, at first without our settings
	version  int64
	unstated bool // no file gives the version
}

func (p *planner) installContainerd() error {
	now, original, err := p.original()
	if err != nil {
		return err
	}
	c := &containerd{planner: p}
	if c.found, err = p.withImports(original); err != nil {
		return err
	}
	if err := c.identify(); err != nil {
		return err
	}
	settings, err := c.missing()
	if err != nil {
		return err
	}
	main := original
	if len(settings) > 0 {
		if main, err = c.configure(settings); err != nil {
			return err
		}
	}
	c.noteCDI()
	p.noteSocket(c.found, nriTable.With("socket_path"), nriTable.With("disable_connections"))
	if main.content != nil && now.content != nil && tomledit.Equal(main.values, now.values) {
		return nil // our lines stay where they are, whatever has been written around them
	}
	return p.set(main.path, main.content)
}

func (p *planner) uninstallContainerd() error {
	now, original, err := p.original()
	if err != nil {
		if content, _ := p.root.read(p.RuntimeConfig); content == nil || bytes.Contains(content, []byte(tomledit.Signature)) {
			return err
		}
		return nil // it is broken, but holds nothing of ours
	}
	if found, err := p.withImports(original); err == nil { // the operator's mistakes are no reason to stay
		p.note(found.stillRequired(nriRequired))
	}
	return p.set(now.path, original.content)
}

// missing lists the settings that do not hold yet.
func (c *containerd) missing() ([]setting, error) {
	settings, err := c.unblock()
	if errors.Is(err, errNoCRI) && !c.requiresPlugin() {
		c.note(err.Error() + ". Annotations will do nothing; ctr, nerdctl and Docker can use the CDI devices.")
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	c.NRI = true
	cri := key{"plugins", criRuntimePlugin}
	if c.version < 3 {
		cri = key{"plugins", criPlugin}
	}
	if c.release < alwaysCDI {
		settings = append(settings, setting{cri.With("enable_cdi"), true, c.release >= onByDefault, withoutCDI})
	}
	dirs, err := c.found.specDirs(cri.With("cdi_spec_dirs"))
	if err != nil {
		return nil, err
	}
	settings = append(append(settings, dirs...), setting{key: nriTable.With("disable"), value: false, byDefault: c.release >= onByDefault})
	if c.requiresPlugin() {
		more, note, err := c.found.validator(nriValidator.With("enable"), nriRequired, nriValidator.With("tolerate_missing_plugins_annotation"))
		if err != nil {
			return nil, err
		}
		if settings = append(settings, more...); c.binary == nil && c.release < mergesTables {
			note += "\ncontainerd before 2.2 ignores the requirement."
		}
		c.note(note)
	}
	settings = slices.DeleteFunc(settings, func(s setting) bool { return c.against(c.found, s) == nil })
	if len(settings) > 0 || c.release < onByDefault {
		return settings, c.checkNotVersion1()
	}
	return nil, nil
}

var errNoCRI = errors.New("disabled_plugins turns off CRI, and only CRI's containers reach NRI")

// unblock takes NRI off disabled_plugins. containerd joins those lists, so no drop-in can do it.
func (c *containerd) unblock() (settings []setting, err error) {
	for i, l := range c.found {
		disabled, err := l.strings(disabledKey)
		if err != nil {
			return nil, err
		}
		if slices.ContainsFunc(disabled, func(name string) bool { return name == "cri" || name == criPlugin || name == criRuntimePlugin }) {
			return nil, fmt.Errorf("%s: %w", l.at(disabledKey), errNoCRI)
		}
		if rest := slices.DeleteFunc(slices.Clone(disabled), func(name string) bool { return name == nriPlugin }); len(rest) < len(disabled) {
			if settings = []setting{{key: disabledKey, value: rest}}; i > 0 {
				return nil, settings[0].overriddenBy(l)
			}
		}
	}
	return settings, nil
}

// checkNotVersion1 refuses a file whose meaning a version line would change.
func (c *containerd) checkNotVersion1() error {
	main := c.found[0]
	names := main.pluginNames()
	const migrate = "give each plugin its full name and write version = 2, or on containerd 2 run containerd config migrate"
	switch stated := versionKey.In(main.values); {
	case stated == int64(1) || c.version == 1:
		l, _ := c.found.last(versionKey)
		return fmt.Errorf("%s: gpufence cannot edit version 1; %s", l.at(versionKey), migrate)
	case stated == nil && slices.ContainsFunc(names, func(name string) bool { return !strings.Contains(name, ".") }):
		return fmt.Errorf("%q has no version line and uses version 1's short names, which gpufence cannot edit; %s", main.name, migrate)
	case c.unstated && len(names) > 0 && c.release < onByDefault:
		return fmt.Errorf("%q has no version line, so containerd 1.7 ignores its plugin settings; if you mean them, make version = 2 its first line", main.name)
	}
	return nil
}

// against returns the file that keeps a setting from holding, or nil if it holds.
func (c *containerd) against(files layers, s setting) *layer {
	if slices.Equal(s.key, disabledKey) {
		files = files[:1]
	}
	if l, value := files.last(s.key); !s.isMetBy(value) {
		return &l
	}
	if len(s.key) > 2 && c.release < mergesTables {
		if l, _ := files.last(s.key[:2]); !s.isMetBy(s.key.In(l.values)) {
			return &l
		}
	}
	return nil
}

// configure plans any drop-in, and returns the main file with its edits.
func (c *containerd) configure(settings []setting) (layer, error) {
	main, path := c.found[0], ""
	if c.release >= mergesTables {
		path = main.dropInPath()
	}
	// Up to 2.2 the last version read decides how every file is taken, so ours repeats it.
	version := setting{key: versionKey, value: c.version}
	if versionKey.In(main.values) == nil {
		settings = slices.Insert(settings, 0, version)
	}
	if main.content == nil {
		main.content = []byte(createdMark)
	}
	files, made, dropped := c.found, []setting{}, []setting{version}
	for _, s := range settings {
		edited, planned, err := c.try(main, path, dropped, s)
		if err != nil {
			return main, err
		}
		if l := c.against(planned, s); l != nil && s.without == "" {
			return main, s.overriddenBy(*l)
		} else if l != nil {
			c.note(fmt.Sprintf("%v. Until then, %s.", s.overriddenBy(*l), s.without))
			continue
		}
		if main, files, made = edited, planned, append(made, s); path != "" && len(s.key) > 1 {
			dropped = append(dropped, s)
		}
	}
	if err := c.validate(files, made); err != nil {
		return main, err
	}
	if len(dropped) > 1 {
		return main, c.create(path, dropIn(dropped))
	}
	return main, nil
}

// try returns the main file and all the files with one more setting. Top-level keys are always set
// in the main file.
func (c *containerd) try(main layer, path string, dropped []setting, s setting) (layer, layers, error) {
	if path != "" && len(s.key) > 1 {
		ours, err := c.root.parse(path, dropIn(append(slices.Clone(dropped), s)))
		if err != nil {
			return main, nil, err
		}
		files, err := c.withImports(main, ours)
		return main, files, err
	}
	rest, created := bytes.CutPrefix(main.content, []byte(createdMark))
	content, err := tomledit.Set(rest, s.key, s.value)
	if err != nil {
		return main, nil, fmt.Errorf("%s: %w", main.at(s.key), err)
	}
	if created {
		content = append([]byte(createdMark), content...)
	}
	if main, err = c.root.parse(main.path, content); err != nil {
		return main, nil, err
	}
	return main, append(layers{main}, c.found[1:]...), nil
}
