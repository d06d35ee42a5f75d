package cdi

import (
	"bytes"
	"fmt"
	"os"
	"strconv"

	"github.com/gpufence/gpufence/internal/ocihook"
	"github.com/gpufence/gpufence/internal/request"
)

const (
	// millis is milligpu for the device plugin. With a class of its own, its names cannot clash with
	// a ladder's, and always lead to the daemon's hook and settings.
	millis       = "millis"
	grantsHeader = "# Written by gpufence-nri for the pods that kubelet gives a GPU. They do not start without it.\n"
	// MaxGrantedGPUs is the most GPUs that one container can be granted.
	MaxGrantedGPUs = 32
)

// Grant returns the device that holds a container to a fraction of one GPU, or to several whole ones.
func Grant(milligpu int) Device { return Device{millis, strconv.Itoa(milligpu)} }

// Grants is the spec of every Grant. It has them all because kubelet remembers names across a reboot,
// and does not ask for them again.
type Grants struct {
	dir     Dir
	content []byte
}

// Grants makes the spec, and does not write it yet.
func (d Dir) Grants(program ocihook.Program) (*Grants, error) {
	var names []string
	for amount := 1; amount <= MaxGrantedGPUs*request.WholeGPU; amount++ {
		if amount < request.WholeGPU || amount%request.WholeGPU == 0 {
			names = append(names, Grant(amount).name)
		}
	}
	content, err := render(program, millis, names...)
	return &Grants{d, content}, err
}

// Keep writes the spec if it is missing or has changed.
func (g *Grants) Keep() error {
	name := ladderFile(millis)
	if found, err := os.ReadFile(g.dir.path(name)); err == nil && bytes.Equal(found, g.content) {
		return nil
	}
	if err := g.dir.write(name, g.content); err != nil {
		return fmt.Errorf("write the CDI spec %s: %w; make the last of cdiSpecDirs writable", name, err)
	}
	return nil
}
