package install

import (
	"bytes"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpufence/gpufence/internal/tomledit"
)

const (
	createdMark   = "# created " + tomledit.Signature + "\n"
	newestVersion = 4
	maxImports    = 1000
)

var (
	versionKey  = key{"version"}
	importsKey  = key{"imports"}
	disabledKey = key{"disabled_plugins"}

	globEscaper = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`)
)

// original returns containerd's file as it is, and as it would be without our edits.
func (p *planner) original() (now, original layer, err error) {
	content, err := p.root.read(p.RuntimeConfig)
	if err != nil {
		return now, original, err
	}
	if now, err = p.root.parse(p.RuntimeConfig, content); err != nil || content == nil {
		return now, now, err
	}
	if content, err = tomledit.Undo(content); err != nil {
		return now, original, fmt.Errorf("%q: %w", now.name, err)
	}
	if rest, created := bytes.CutPrefix(content, []byte(createdMark)); created && len(rest) == 0 {
		content = nil
	} else if created {
		// The operator has taken the file on, and wrote the rest of it for our version.
		if content = rest; tomledit.Line(rest, versionKey) == 0 && versionKey.In(now.values) != nil {
			content = fmt.Appendf(nil, "version = %v\n%s", versionKey.In(now.values), rest)
		}
	}
	original, err = p.root.parse(p.RuntimeConfig, content)
	return now, original, err
}

// imports returns a file's imports as absolute patterns.
func (l layer) imports() ([]string, error) {
	patterns, err := l.strings(importsKey)
	for i, pattern := range patterns {
		if patterns[i] = filepath.Clean(pattern); !filepath.IsAbs(pattern) {
			patterns[i] = filepath.Join(filepath.Dir(l.path), pattern)
		}
	}
	return patterns, err
}

// withImports reads what main imports, breadth first as containerd does. Nothing is imported by
// default, whatever `containerd config dump` shows. Planned files stand in for our own.
func (p *planner) withImports(main layer, planned ...layer) (layers, error) {
	all := layers{main}
	for i := 0; i < len(all); i++ {
		paths, err := p.importedBy(all[i], planned)
		if err != nil {
			return nil, err
		}
		for _, path := range paths {
			isThis := func(l layer) bool { return l.path == path }
			if slices.ContainsFunc(all, isThis) {
				continue
			}
			if at := slices.IndexFunc(planned, isThis); at >= 0 {
				all = append(all, planned[at])
				continue
			}
			loaded, err := p.root.load(path)
			if err != nil {
				return nil, err
			}
			if len(loaded) == 0 {
				return nil, fmt.Errorf("%s: the import %q does not exist, so containerd cannot start; remove it from the list", all[i].at(importsKey), path)
			}
			if all = append(all, loaded...); len(all) > maxImports {
				return nil, fmt.Errorf("%q imports over %d files; look for a link that loops", main.name, maxImports)
			}
		}
	}
	return all, nil
}

func (p *planner) importedBy(l layer, planned layers) ([]string, error) {
	patterns, err := l.imports()
	var paths []string
	for _, pattern := range patterns {
		if !strings.Contains(pattern, "*") {
			paths = append(paths, pattern)
			continue
		}
		matches, err := p.root.glob(pattern)
		if err != nil {
			return nil, fmt.Errorf("%s: %q: %w", l.at(importsKey), pattern, err)
		}
		matches = slices.DeleteFunc(matches, p.owns)
		for _, file := range planned {
			if ok, _ := filepath.Match(pattern, file.path); ok {
				matches = append(matches, file.path)
			}
		}
		slices.Sort(matches)
		paths = append(paths, matches...)
	}
	return paths, err
}

// dropInPath returns a place for our drop-in that the file imports, or "".
func (l layer) dropInPath() string {
	patterns, _ := l.imports() // withImports has reported any error
	for _, pattern := range slices.Backward(patterns) {
		path := filepath.Join(filepath.Dir(pattern), "zz-gpufence.toml")
		if ok, _ := filepath.Match(pattern, path); ok && strings.Contains(pattern, "*") && !strings.ContainsAny(path, "*?[") {
			return path
		}
	}
	return ""
}

// version returns the version that the files end up with, or 0 if none gives one.
func (ls layers) version() (version int64, err error) {
	for _, l := range ls {
		value := versionKey.In(l.values)
		if value == nil {
			continue
		}
		if version, _ = value.(int64); version < 1 || version > newestVersion {
			return 0, fmt.Errorf("%s: version = %s is not one that this gpufence knows; write 2, 3 or %d without quotes, or upgrade gpufence",
				l.at(versionKey), tomledit.Format(value), newestVersion)
		}
	}
	return version, nil
}

// pluginNames lists the plugins that a file configures, disables or requires.
func (l layer) pluginNames() []string {
	tables, _ := l.values["plugins"].(tomledit.Table)
	disabled, _ := l.strings(disabledKey) // containerd reports a wrong type
	required, _ := l.strings(key{"required_plugins"})
	return slices.Concat(slices.Collect(maps.Keys(tables)), disabled, required)
}
