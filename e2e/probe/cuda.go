package probe

import "github.com/gpufence/gpufence/internal/gpu"

// OutOfMemory is CUDA_ERROR_OUT_OF_MEMORY.
const OutOfMemory = 2

// Use makes a device's primary context current, and returns it.
func (p *Probe) Use(device int) uint64 {
	p.Must("cuInit", 0)
	context := p.Must("cuDevicePrimaryCtxRetain", Out, device)
	p.Must("cuCtxSetCurrent", context)
	return context
}

// Alloc calls cuMemAlloc and returns its status.
func (p *Probe) Alloc(bytes uint64) int { return p.Try("cuMemAlloc_v2", Out, bytes).Status() }

// Fill allocates pieces of one size until one is refused, and returns how many bytes it got.
func (p *Probe) Fill(piece uint64) (bytes uint64) {
	for p.err == nil {
		switch status := p.Alloc(piece); status {
		case 0:
			bytes += piece
		case OutOfMemory:
			return bytes
		default:
			p.Failf("cuMemAlloc returned %d", status)
		}
	}
	return bytes
}

// MemInfo calls cuMemGetInfo.
func (p *Probe) MemInfo() (free, total uint64) {
	result := p.Try("cuMemGetInfo_v2", Out, Out)
	if result.Status() != 0 {
		p.Failf("cuMemGetInfo returned %d", result.Status())
	}
	return result.Out[0], result.Out[1]
}

// UUID returns the UUID of a CUDA device.
func (p *Probe) UUID(device int) (uuid gpu.UUID) {
	buffer := p.Put(uuid)
	p.Must("cuDeviceGetUuid", buffer, device)
	p.Get(buffer, &uuid)
	return uuid
}

// Memory is NVML's account of a card.
type Memory struct{ Total, Reserved, Free, Used uint64 }

// MemoryV2 is an empty nvmlMemory_v2_t.
var MemoryV2 = [5]uint64{2<<24 | 40}

// NVMLMemory asks NVML inside the probe, by both versions of the call.
func (p *Probe) NVMLMemory(uuid gpu.UUID) (v1, v2 Memory) {
	p.Must("nvmlInit_v2")
	device := p.Must("nvmlDeviceGetHandleByUUID", uuid.String(), Out)
	words := MemoryV2
	buffer := p.Put(words)
	p.Must("nvmlDeviceGetMemoryInfo_v2", device, buffer)
	p.Get(buffer, &words)
	v2 = Memory{words[1], words[2], words[3], words[4]}
	p.Must("nvmlDeviceGetMemoryInfo", device, buffer)
	p.Get(buffer, &words)
	p.Must("nvmlShutdown")
	return Memory{Total: words[0], Free: words[1], Used: words[2]}, v2
}

// Location is CUmemLocation.
type Location struct{ Type, ID uint32 }

// The locations that the tests use.
var (
	OnDevice = Location{Type: 1}
	OnHost   = Location{Type: 3} // NUMA node 0
)

// ShareByFD is CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR.
const ShareByFD = 1

// Properties is CUmemPoolProps, which starts as CUmemAllocationProp does.
type Properties struct {
	Type, HandleTypes uint32
	Location          Location
	_                 [72]byte
}

// Pinned describes ordinary memory at a location.
func Pinned(location Location, handleTypes uint32) Properties {
	return Properties{Type: 1, HandleTypes: handleTypes, Location: location}
}

// Map gives a cuMemCreate handle an address that device 0 can write to.
func (p *Probe) Map(handle, bytes uint64) uint64 {
	const readWrite = 3
	address := p.Must("cuMemAddressReserve", Out, bytes, 0, 0, 0)
	p.Must("cuMemMap", address, bytes, 0, handle, 0)
	p.Must("cuMemSetAccess", address, bytes, [3]uint32{OnDevice.Type, OnDevice.ID, readWrite}, 1)
	return address
}

// PTX wraps declarations and the body of a kernel named "k" into a module.
func PTX(declarations, body string) string {
	return ".version 6.4\n.target sm_75\n.address_size 64\n" + declarations +
		"\n.visible .entry k(.param .u64 arg) {\n.reg .u64 %r<8>;\nld.param.u64 %r0, [arg];\n" + body + "\nret;\n}\n"
}

// Launch prepares one thread's run of a kernel from PTX.
func (p *Probe) Launch(kernel, arg uint64) Call {
	return p.Fn("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, 0, [1]uint64{p.Put(arg)}, 0)
}
