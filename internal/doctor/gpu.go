package doctor

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/fence"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/library"
	"github.com/gpufence/gpufence/internal/request"
	"github.com/gpufence/gpufence/internal/size"
)

const (
	nvmlTimeout = time.Minute // a cold driver takes seconds for each GPU
	testLimit   = "777Mi"     // no card's own size
)

type machine struct {
	driver  string
	devices []gpu.Device
	err     error
}

func readMachine(nvml string) machine {
	done := make(chan machine, 1)
	go func() {
		driver, err := gpu.Open(nvml)
		if err != nil {
			done <- machine{err: err}
			return
		}
		devices, err := driver.Devices()
		driver.Close()
		done <- machine{driver.Version, devices, err}
	}()
	select {
	case m := <-done:
		return m
	case <-time.After(nvmlTimeout):
		return machine{err: errors.New("NVML does not answer; check nvidia-smi, and the kernel's log for Xid errors")}
	}
}

// checkGPUs returns the GPUs that can be fenced.
func (d *doctor) checkGPUs() []gpu.Device {
	m := readMachine(d.settings.NVMLLibrary)
	if m.err == nil && len(m.devices) == 0 {
		m.err = errors.New("NVML lists no GPU; check nvidia-smi -L")
	}
	if m.err != nil {
		d.problem("driver", Fail, m.err, "check that nvidia-smi works on this machine")
		return nil
	}
	d.add("driver", OK, fmt.Sprintf("%s on linux/%s", m.driver, runtime.GOARCH), "")
	// One bad card among good ones spoils only the containers that get it.
	bad := Fail
	if slices.ContainsFunc(m.devices, func(g gpu.Device) bool { return g.Problem == nil && g.Mode == gpu.Shared }) {
		bad = Warn
	}
	for _, g := range m.devices {
		share := fmt.Sprintf("nvidia-smi -i %d -c DEFAULT", g.Index)
		switch {
		case errors.Is(g.Problem, gpu.ErrMIG):
			d.add("gpu", bad, fmt.Sprintf("%s has MIG enabled, so limits on it are refused", g), fmt.Sprintf("rely on the MIG instances' sizes, or run nvidia-smi -i %d -mig 0", g.Index))
		case g.Problem != nil:
			d.problem("gpu", bad, fmt.Errorf("%s: %w", g, g.Problem), "check it with nvidia-smi")
		case g.Mode == gpu.Exclusive:
			d.add("gpu", bad, fmt.Sprintf("%s is in exclusive compute mode, so only one process can use it", g), share)
		case g.Mode == gpu.Prohibited:
			d.add("gpu", bad, fmt.Sprintf("%s is in prohibited compute mode, so no process can use it", g), share)
		default:
			d.add("gpu", OK, fmt.Sprintf("%s: %s usable, no MIG, default compute mode", g, size.Format(g.Usable&^(size.MiB-1))), "")
		}
	}
	return slices.DeleteFunc(m.devices, func(g gpu.Device) bool { return g.Problem != nil })
}

func (d *doctor) checkGate(ctx context.Context, devices []gpu.Device) {
	lib, err := library.Load(d.settings.Library)
	if err == nil {
		err = library.CheckExecutable(lib.Path)
	}
	if err != nil {
		d.problem("library", Fail, err, "reinstall gpufence")
	} else {
		d.add("library", OK, lib.Path, "")
	}
	if err != nil || len(devices) == 0 {
		d.add("self-test", Skip, "it needs the library and a GPU that can be fenced", "")
	} else if err := d.selfTest(ctx, devices); err != nil {
		d.problem("self-test", Fail, err, "run gpufence run --memory 1Gi -- nvidia-smi to see more")
	} else {
		d.add("self-test", OK, "under a limit of "+testLimit+", the driver gave that as each GPU's size", "")
	}
}

// selfTest asks NVML for the cards' sizes from inside a fence. The answer is the limit only if the
// library loads, finds its region, sees the driver's requests and can tell their GPU.
func (d *doctor) selfTest(ctx context.Context, devices []gpu.Device) error {
	dir, err := os.MkdirTemp("", "gpufence-doctor-")
	if err != nil {
		return fmt.Errorf("%w; set TMPDIR to a writable directory", err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	settings := d.settings
	settings.StateDir, settings.Mode = dir, config.Enforce
	fencer, err := fence.New(settings, func(context.Context) ([]gpu.Device, error) { return devices, nil })
	if err != nil {
		return err
	}
	req, err := request.Sources{Memory: request.Source{Key: "limit", Value: testLimit}}.Request()
	if err != nil {
		return err
	}
	fenced, err := fencer.AdmitCommand(ctx, "doctor", req, os.Environ())
	if err != nil {
		return err
	}
	defer func() { _ = fenced.Release() }() // its directory goes anyway

	ctx, cancel := context.WithTimeout(ctx, 2*nvmlTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, d.SizesCommand[0], slices.Concat(d.SizesCommand[1:], []string{settings.NVMLLibrary})...)
	var stderr bytes.Buffer
	cmd.Env, cmd.Stderr = append(os.Environ(), fenced.Edits.Env...), &stderr
	output, err := cmd.Output()
	var sizes map[gpu.UUID]uint64
	if err == nil {
		err = json.Unmarshal(output, &sizes)
	}
	said := strings.TrimSpace(stderr.String())
	if err != nil {
		return fmt.Errorf("a fenced process could not read the GPUs' sizes (%w): %s", err, said)
	}
	for _, limit := range fenced.Limits {
		if got := sizes[limit.GPU]; got != limit.Memory {
			return fmt.Errorf("%s: under a limit of %s its size is %s, so limits may not hold; upgrade gpufence, which may not know this driver",
				strings.TrimSpace(said+" "+limit.GPU.String()), testLimit, size.Format(got))
		}
	}
	return nil
}

// WriteSizes writes each GPU's size as NVML gives it to this process.
func WriteSizes(out io.Writer, nvml string) error {
	m := readMachine(nvml)
	if m.err != nil {
		return m.err
	}
	sizes := map[gpu.UUID]uint64{}
	for _, device := range m.devices {
		sizes[device.UUID] = device.Total
	}
	return json.NewEncoder(out).Encode(sizes)
}
