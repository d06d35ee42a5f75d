package main

import (
	"math"

	"github.com/gpufence/gpufence/e2e/probe"
)

// Vulkan's structures are written as words: a type, a null pNext, then the fields.
func (t *taker) vulkan(n int) {
	const (
		allocateInfo   = 5
		outOfDeviceRAM = -2
	)
	if n == 0 {
		t.kept = t.vulkanDevice()
	}
	if len(t.kept) == 0 {
		return
	}
	device, memoryType := t.kept[0], t.kept[1]
	if t.try("vkAllocateMemory", device, [4]uint64{allocateInfo, 0, piece, memoryType}, 0, out); t.status == outOfDeviceRAM {
		t.status = probe.OutOfMemory
	}
}

func (t *taker) vulkanDevice() []uint64 {
	const (
		instanceInfo, queueInfo, deviceInfo = 1, 2, 3
		nvidia, deviceLocal                 = 0x10de, 1
	)
	made := t.Try("vkCreateInstance", [8]uint64{instanceInfo}, 0, out)
	var cards [8]uint64
	list := t.Put(cards)
	if made.Status() == 0 {
		t.Try("vkEnumeratePhysicalDevices", made.Out[0], [1]uint32{uint32(len(cards))}, list)
	}
	t.Get(list, &cards)
	for _, card := range cards {
		var properties [256]uint32
		buffer := t.Put(properties)
		if card == 0 {
			break
		}
		t.Try("vkGetPhysicalDeviceProperties", card, buffer)
		if t.Get(buffer, &properties); properties[2] != nvidia {
			continue
		}
		queue := t.Put([5]uint64{queueInfo, 0, 0, 1, t.Put(math.Float32bits(1))})
		device := t.Must("vkCreateDevice", card, [9]uint64{deviceInfo, 0, 1 << 32, queue}, 0, out)
		t.Try("vkGetPhysicalDeviceMemoryProperties", card, buffer)
		t.Get(buffer, &properties)
		for i := range min(properties[0], 32) {
			if properties[1+2*i] == deviceLocal {
				return []uint64{device, uint64(i)}
			}
		}
	}
	t.Failf("%w: Vulkan lists no NVIDIA device", errSkip)
	return nil
}

func (t *taker) gl(name string, args ...any) probe.Result {
	return t.Do(t.At(name, t.Try("eglGetProcAddress", name).Value, args...))
}

func (t *taker) egl(n int) {
	const (
		platformDevice, openGL           = 0x313f, 0x30a2
		arrayBuffer, staticDraw          = 0x8892, 0x88e4
		r8, red, unsignedByte, glNoSpace = 0x8229, 0x1903, 0x1401, 0x505
	)
	if n == 0 {
		display := t.gl("eglGetPlatformDisplayEXT", platformDevice, t.gl("eglQueryDevicesEXT", 1, out, out).Out[0], 0).Value
		if t.Try("eglInitialize", display, 0, 0).Status() == 0 {
			t.Failf("%w: EGL has no device", errSkip)
		}
		t.Try("eglBindAPI", openGL)
		if t.Try("eglMakeCurrent", display, 0, 0, t.Try("eglCreateContext", display, 0, 0, 0).Value).Status() == 0 {
			t.Failf("eglMakeCurrent failed")
		}
	}
	t.gl("glBindBuffer", arrayBuffer, t.gl("glGenBuffers", 1, out).Out[0])
	t.gl("glBufferData", arrayBuffer, piece, 0, staticDraw)
	t.gl("glClearBufferData", arrayBuffer, r8, red, unsignedByte, [1]byte{7})
	t.gl("glFinish")
	if t.status = t.gl("glGetError").Status(); t.status == glNoSpace {
		t.status = probe.OutOfMemory
	}
}
