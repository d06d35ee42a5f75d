package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	library "tags.cncf.io/container-device-interface/pkg/cdi"
	format "tags.cncf.io/container-device-interface/specs-go"
)

func (d *doctor) checkCDI() {
	var dirs []string
	for _, dir := range library.DefaultSpecDirs {
		if dir, err := d.Root.Resolve(dir); err == nil {
			dirs = append(dirs, dir)
		}
	}
	cache, _ := library.NewCache(library.WithSpecDirs(dirs...), library.WithAutoRefresh(false)) // its errors are read below
	problems := cache.GetErrors()
	for _, v := range []struct{ check, vendor, ifMissing, fix string }{
		{"nvidia-cdi", "nvidia.com", "so --device nvidia.com/gpu=0 will not work", "nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"},
		{"gpufence-cdi", "gpufence.io", "so only annotations can ask for a limit", "gpufence cdi generate"},
	} {
		specs := cache.GetVendorSpecs(v.vendor)
		name, _, _ := strings.Cut(v.vendor, ".")
		var paths []string
		var problem error
		for _, spec := range specs {
			if paths = append(paths, spec.GetPath()); problem == nil {
				problem = d.checkPaths(spec)
			}
		}
		// A file that does not parse has no vendor, so its name stands in.
		for _, path := range slices.Sorted(maps.Keys(problems)) {
			if slices.Contains(paths, path) || strings.Contains(filepath.Base(path), name) {
				problem = problems[path][0]
			}
		}
		switch {
		case problem != nil:
			d.add(v.check, Fail, problem.Error(), "remove that file, then run "+v.fix)
		case len(specs) == 0:
			d.add(v.check, Warn, fmt.Sprintf("no spec for %s in %s, %s", v.vendor, strings.Join(library.DefaultSpecDirs, " or "), v.ifMissing), v.fix)
		default:
			d.add(v.check, OK, strings.Join(paths, ", "), "")
		}
	}
}

// checkPaths finds a spec that has outlived its files, as NVIDIA's does when the driver is upgraded.
func (d *doctor) checkPaths(spec *library.Spec) error {
	all := []format.ContainerEdits{spec.ContainerEdits}
	for _, device := range spec.Devices {
		all = append(all, device.ContainerEdits)
	}
	for _, edits := range all {
		var paths []string
		for _, mount := range edits.Mounts {
			paths = append(paths, mount.HostPath)
		}
		for _, hook := range edits.Hooks {
			paths = append(paths, hook.Path)
		}
		for _, path := range paths {
			if _, err := fs.Stat(d.Root, path); filepath.IsAbs(path) && errors.Is(err, fs.ErrNotExist) {
				return fmt.Errorf("%q names %q, which does not exist", spec.GetPath(), path)
			}
		}
	}
	return nil
}
