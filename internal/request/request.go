// Package request turns what a user wrote into what a container asks for.
package request

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/gpufence/gpufence/internal/size"
)

// Request is what one container asks for.
type Request struct {
	Memory    size.Size
	Compute   uint64    // thousandths of each GPU's time; 0 is no cap
	WholeGPUs int       // how many a milligpu of 2000 or more stands for
	Injection Injection // empty leaves it to the operator
	Devices   Devices
	ByIndex   map[int]Amounts // in place of Memory and Compute, by the place of a GPU among the container's
	Granted   bool            // by kubelet, so that nothing may raise it

	Source        Source // what errors name: where Memory was written or, if there is none, Compute
	MemorySource  Source
	ComputeSource Source
	DevicesSource Source
}

// IsEmpty reports whether the container asks for no fence.
func (r Request) IsEmpty() bool {
	return r.Memory.IsNone() && r.Compute == 0 && len(r.ByIndex) == 0 && r.Devices.IsNone()
}

// Amounts are a request's two halves on one GPU.
type Amounts struct {
	Memory  size.Size
	Compute uint64
}

// On returns what is asked for on the GPU at a place among the container's.
func (r Request) On(index int) Amounts {
	if amounts, ok := r.ByIndex[index]; ok {
		return amounts
	}
	return Amounts{r.Memory, r.Compute}
}

// named sets Source from the other sources.
func (r Request) named() Request {
	r.Source = cmp.Or(r.MemorySource, r.ComputeSource, r.DevicesSource)
	if r.Compute != 0 && r.Memory.IsNone() {
		r.Source = r.ComputeSource
	}
	r.Source.Aimed = r.Source.Aimed || r.Compute != 0 && r.ComputeSource.Aimed || !r.Devices.IsNone()
	return r
}

// Source is the annotation or flag that a value came from.
type Source struct {
	Key   string `json:"key"`
	Value string `json:"value"`
	// Aimed is set when the value was written for this container and not for its whole pod.
	Aimed bool `json:"-"`
}

// Wrap puts the key and the value in front of an error.
func (s Source) Wrap(err error) error {
	return fmt.Errorf("%s=%s: %w", printable(s.Key), quote(s.Value), err)
}

// quote keeps a message on one line and of readable length, whatever the user wrote.
func quote(text string) string {
	const most = 120
	if len(text) > most {
		return strconv.Quote(text[:most]) + "..."
	}
	return strconv.Quote(text)
}

func printable(key string) string {
	if quoted := quote(key); quoted != `"`+key+`"` {
		return quoted
	}
	return key
}

// Sources are the values that make up a request. One with no Key was not given.
type Sources struct{ Memory, Compute, Milligpu, Devices Source }

// Request reads the values. Memory and Compute each override their half of Milligpu.
func (s Sources) Request() (r Request, err error) {
	if s.Milligpu.Key != "" {
		milligpu, err := ParseMilligpu(s.Milligpu.Value)
		if err != nil {
			return Request{}, s.Milligpu.Wrap(err)
		}
		r = Request{Compute: min(milligpu, WholeGPU), MemorySource: s.Milligpu, ComputeSource: s.Milligpu}
		r.Memory.Share = r.Compute * size.Whole / WholeGPU
		if milligpu > WholeGPU {
			r.WholeGPUs = int(milligpu / WholeGPU)
		}
	}
	if s.Memory.Key != "" {
		if r.Memory, err = size.Parse(s.Memory.Value); err != nil {
			return Request{}, s.Memory.Wrap(err)
		}
		r.MemorySource = s.Memory
	}
	if s.Compute.Key != "" {
		if r.Compute, err = ParseCompute(s.Compute.Value); err != nil {
			return Request{}, s.Compute.Wrap(err)
		}
		r.ComputeSource = s.Compute
	}
	if s.Devices.Key != "" {
		if r.Devices, err = ParseDevices(s.Devices.Value); err != nil {
			return Request{}, s.Devices.Wrap(err)
		}
		if !r.Devices.IsNone() {
			r.DevicesSource = s.Devices
		}
	}
	return r.named(), nil
}

// WholeIfUnsized makes a request for GPUs that says nothing of their limits one for all of each.
func (r Request) WholeIfUnsized() Request {
	if !r.Devices.IsNone() && r.MemorySource.Key == "" && r.ComputeSource.Key == "" {
		r.Memory.Share, r.Compute, r.MemorySource, r.ComputeSource = size.Whole, WholeGPU, r.DevicesSource, r.DevicesSource
	}
	return r
}

// Injection is how the library gets into a container's processes.
type Injection string

// The ways to inject.
const (
	InjectFile Injection = "file" // a mounted /etc/ld.so.preload
	InjectEnv  Injection = "env"  // LD_PRELOAD
)

// ParseInjection reads an Injection in any letter case.
func ParseInjection(text string) (Injection, error) {
	injection := Injection(strings.ToLower(strings.TrimSpace(text)))
	if injection != InjectFile && injection != InjectEnv {
		return "", fmt.Errorf("write %s (mounts /etc/ld.so.preload) or %s (sets LD_PRELOAD)", InjectFile, InjectEnv)
	}
	return injection, nil
}
