package rig

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// Meter reads the driver's series of utilisation samples, which cover all of a real GPU's time in periods of 200 ms.
// NVML's current figure would not do: on an H100 it showed a kernel of 20 ms in every 67 ms as anything from 20 to
// 40%, for seconds on end, as if it covered only half of each period.
type Meter struct {
	device nvml.Device
	latest uint64 // the timestamp of the last sample that was read
}

// Meter returns one that starts with the period that is under way.
func (c *Card) Meter() (*Meter, error) {
	if ret := nvml.Init(); ret != nvml.SUCCESS {
		return nil, fmt.Errorf("start NVML: %w", ret)
	}
	device, ret := nvml.DeviceGetHandleByUUID(c.UUID.String())
	if ret != nvml.SUCCESS {
		return nil, fmt.Errorf("find GPU %s: %w", c.UUID, ret)
	}
	m := &Meter{device: device}
	return m, m.Restart()
}

// Restart leaves out the periods that have ended.
func (m *Meter) Restart() error {
	_, err := m.samples()
	return err
}

// Busy returns the percentage of time in which the GPU was busy, over the periods that have ended since the last
// call. If none has, it waits for one. The driver keeps the last 14 s.
func (m *Meter) Busy() (percent float64, err error) {
	for began := time.Now(); time.Since(began) < time.Second; time.Sleep(10 * time.Millisecond) {
		samples, err := m.samples()
		for _, sample := range samples {
			percent += float64(binary.NativeEndian.Uint32(sample.SampleValue[:])) / float64(len(samples))
		}
		if err != nil || len(samples) > 0 {
			return percent, err
		}
	}
	return 0, errors.New("NVML gave no utilisation sample for a second")
}

// samples returns the new ones. One whose timestamp is within half a period of the last is taken to be the same
// sample.
func (m *Meter) samples() ([]nvml.Sample, error) {
	const halfPeriod = 100 * time.Millisecond
	_, samples, ret := m.device.GetSamples(nvml.GPU_UTILIZATION_SAMPLES, m.latest+uint64(halfPeriod.Microseconds()))
	if ret == nvml.ERROR_NOT_FOUND {
		return nil, nil
	}
	if ret != nvml.SUCCESS {
		return nil, fmt.Errorf("read the GPU's utilisation samples: %w", ret)
	}
	for _, sample := range samples {
		m.latest = max(m.latest, sample.TimeStamp)
	}
	return samples, nil
}
