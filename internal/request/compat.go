package request

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/gpufence/gpufence/internal/size"
)

// HAMi's variables.
const (
	HAMiMemory  = "CUDA_DEVICE_MEMORY_LIMIT"
	HAMiCompute = "CUDA_DEVICE_SM_LIMIT"

	hamiPolicy = "GPU_CORE_UTILIZATION_POLICY"
	hamiGPUs   = 16 // the most that it numbers
)

// KAI's annotations.
const (
	kaiFraction  = "gpu-fraction"
	kaiMemory    = "gpu-memory"
	kaiContainer = "gpu-fraction-container-name"
)

// WithKAI takes the memory limit from KAI's annotations on the pod, unless the request has said
// anything of memory. KAI's fraction is of memory alone.
func (r Request) WithKAI(a Annotations) (Request, error) {
	// A runtime does not say which of a pod's containers is first, but KAI gives no other a GPU.
	name, aimed := a.Pod[kaiContainer]
	if r.MemorySource.Key != "" || aimed && name != a.Name {
		return r, nil
	}
	fraction, hasFraction := a.Pod[kaiFraction]
	memory, hasMemory := a.Pod[kaiMemory]
	switch {
	case hasFraction && hasMemory:
		return r, Source{Key: kaiMemory, Value: memory}.Wrap(fmt.Errorf("the pod has %s too; remove one of them", kaiFraction))
	case hasFraction:
		r.MemorySource = Source{Key: kaiFraction, Value: fraction}
		number, err := strconv.ParseFloat(strings.TrimSpace(fraction), 64)
		if err != nil || !(number*size.Whole >= 1 && number <= 1) {
			return r, r.MemorySource.Wrap(errors.New("write a fraction between 0 and 1, such as 0.25"))
		}
		r.Memory.Share = uint64(math.Round(number * size.Whole))
	case hasMemory:
		r.MemorySource = Source{Key: kaiMemory, Value: memory}
		number, err := strconv.ParseUint(strings.TrimSpace(memory), 10, 32)
		if err != nil || number == 0 {
			return r, r.MemorySource.Wrap(errors.New("write a whole number of MiB, such as 4096"))
		}
		r.Memory.Bytes = number * size.MiB
	}
	return r.named(), nil
}

// WithHAMi takes from HAMi's variables the halves that the request has said nothing of. As in HAMi,
// NAME_i comes before NAME, and zero is unset.
func (r Request) WithHAMi(getenv func(string) string) (Request, error) {
	takesMemory := r.MemorySource.Key == ""
	takesCompute := r.ComputeSource.Key == "" && !strings.EqualFold(getenv(hamiPolicy), "disable")
	var bad error
	read := func(wanted bool, name string, origin *Source) uint64 {
		source := Source{Key: name, Value: getenv(name)}
		if !wanted || source.Value == "" {
			return 0
		}
		number, err := parseHAMi(source.Value)
		if err != nil {
			bad = source.Wrap(err)
		} else if number != 0 && origin.Key == "" {
			*origin = source
		}
		return number
	}
	override := func(all Amounts, suffix string) Amounts {
		if bytes := read(takesMemory, HAMiMemory+suffix, &r.MemorySource); bytes != 0 {
			all.Memory = size.Size{Bytes: bytes}
		}
		if percent := read(takesCompute, HAMiCompute+suffix, &r.ComputeSource); percent >= 100 {
			all.Compute = 0
		} else if percent != 0 {
			all.Compute = percent * WholeGPU / 100
		}
		return all
	}
	all := override(r.On(-1), "")
	r.Memory, r.Compute = all.Memory, all.Compute
	for i := range hamiGPUs {
		if one := override(all, "_"+strconv.Itoa(i)); one != all {
			if r.ByIndex == nil {
				r.ByIndex = map[int]Amounts{}
			}
			r.ByIndex[i] = one
		}
	}
	return r.named(), bad
}

var hamiNumber = regexp.MustCompile(`^([0-9]+)([kmg]?)$`)

// parseHAMi refuses what HAMi would misread in silence: it takes 4Gi for 4 bytes, and 1.5g for 1g.
func parseHAMi(text string) (uint64, error) {
	if match := hamiNumber.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text))); match != nil {
		shift := map[string]int{"k": 10, "m": 20, "g": 30}[match[2]]
		if number, err := strconv.ParseUint(match[1], 0, 64); err == nil && number < size.Unlimited>>shift {
			return number << shift, nil
		}
	}
	return 0, errors.New("write a whole number as HAMi reads it: bytes, 4096m or 4g for memory, and 30 for 30% of the time")
}
