// Package ocihook fences containers from the hooks that podman and OCI runtimes run.
package ocihook

import (
	specs "github.com/opencontainers/runtime-spec/specs-go"
)

// Name is the program's file name.
const Name = "gpufence-hook"

// The program's commands. Specs on disk name them, so they outlive a version.
const (
	Precreate = "precreate"
	Created   = "created"
	CDIAdmit  = "cdi-admit"
	Poststop  = "poststop"
)

// Program is gpufence-hook as a runtime is to call it.
type Program struct {
	Path   string
	Config string // empty for the default file
}

// Hook returns the hook that runs one of the program's commands.
func (p Program) Hook(command string, args ...string) specs.Hook {
	argv := []string{Name, command}
	if p.Config != "" {
		argv = append(argv, "--config", p.Config)
	}
	return specs.Hook{Path: p.Path, Args: append(argv, args...)}
}
