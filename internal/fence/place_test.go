package fence

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
	"github.com/gpufence/gpufence/internal/size"
)

// bench is a machine whose Fencer can be made anew, as after a restart.
type bench struct {
	testing.TB
	settings config.Config
	devices  []gpu.Device
	outside  map[gpu.UUID]uint64
}

func newBench(tb testing.TB, gpus int) *bench {
	dir, err := os.MkdirTemp("/dev/shm", "gf") // regions belong on a tmpfs
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = os.RemoveAll(dir) })
	b := &bench{TB: tb, settings: config.Config{StateDir: dir}, outside: map[gpu.UUID]uint64{}}
	for i := range gpus {
		bytes := uint64(16+8*(i%2)) * size.GiB
		b.devices = append(b.devices, gpu.Device{Index: i, UUID: gpu.UUID{byte(i + 1)}, Total: bytes, Usable: bytes})
	}
	return b
}

func (b *bench) fencer() *Fencer {
	f, err := New(b.settings, func(context.Context) ([]gpu.Device, error) { return b.devices, nil })
	if err != nil {
		b.Fatal(err)
	}
	f.Use = func(_ context.Context, uuid gpu.UUID) (gpu.Use, error) { return gpu.Use{Total: b.outside[uuid]}, nil }
	f.Warn = func(region.Owner, error) {}
	return f
}

// ask reads pairs of a key's first word and a value.
func (b *bench) ask(pairs ...string) request.Request {
	annotations := map[string]string{}
	for i := 0; i < len(pairs); i += 2 {
		annotations[pairs[i]+".gpufence.io"] = pairs[i+1]
	}
	req, err := request.Annotations{Container: annotations}.Request()
	if err != nil {
		b.Fatal(err)
	}
	return req.WholeIfUnsized()
}

func TestNoSequenceOverbooksACard(t *testing.T) {
	for seed := range uint64(8) {
		b, random := newBench(t, 4), rand.New(rand.NewPCG(seed, 6))
		b.devices[3].Mode, b.outside[b.devices[1].UUID] = gpu.Exclusive, 5*size.GiB
		b.settings.Placement, b.settings.MemoryOvercommit = []config.Placement{config.Pack, config.Spread}[seed%2], []float64{1, 1.5}[seed/4]
		f, model, admitted, refused := b.fencer(), map[string][]region.Limit{}, 0, 0
		pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
		for step := range 300 {
			id, memory, compute := fmt.Sprint("c", random.IntN(24)), fmt.Sprint(1+random.IntN(12), "Gi"), fmt.Sprint(5+random.IntN(50), "%")
			switch action := random.IntN(10); {
			case action == 0:
				f = b.fencer()
			case action < 4:
				if _, err := f.Release(id); err != nil {
					t.Fatal(err)
				}
				delete(model, id)
			case action == 4 && model[id] != nil:
				changes, _ := f.Set(t.Context(), f.Store.Region(id), b.ask("memory", memory, "compute", compute), random.IntN(2) == 0)
				for i, change := range changes {
					model[id][i] = change.To
				}
			case model[id] == nil:
				devices := pick("auto", "auto", "auto:2", "0", "1,3")
				req := []request.Request{
					b.ask("devices", devices, "memory", memory, "compute", compute), b.ask("devices", devices, "milligpu", pick("125", "250", "500", "1000")),
				}[random.IntN(2)]
				if p, err := f.place(t.Context(), region.Owner{ID: id}, req, b.devices, ""); err == nil {
					model[id], admitted = p.limits, admitted+1
				} else {
					refused++
				}
			}
			b.checkBooks(fmt.Sprintf("seed %d, step %d", seed, step), f, model)
		}
		if admitted < 20 || refused < 20 {
			t.Errorf("seed %d admitted %d and refused %d, which shows little", seed, admitted, refused)
		}
	}
}

func (b *bench) checkBooks(when string, f *Fencer, model map[string][]region.Limit) {
	stored, err := f.Store.Reservations()
	for _, device := range b.devices {
		var sum region.Reservation
		for _, limits := range model {
			for _, limit := range limits {
				if limit.GPU == device.UUID {
					sum = region.Reservation{Memory: sum.Memory + limit.Memory, Milligpu: sum.Milligpu + limit.Compute, Tenants: sum.Tenants + 1}
				}
			}
		}
		if err != nil || sum != stored[device.UUID] {
			b.Fatalf("%s: %s has %+v, %v; want %+v", when, device, stored[device.UUID], err, sum)
		}
		if float64(sum.Memory+b.outside[device.UUID]) > float64(device.Usable)*b.settings.MemoryOvercommit || sum.Milligpu > 1000 || device.Mode == gpu.Exclusive && sum.Tenants > 1 {
			b.Fatalf("%s: %s is overbooked: %+v", when, device, sum)
		}
	}
}

func TestPlacingAgainKeepsTheCard(t *testing.T) {
	b := newBench(t, 2)
	for range 2 {
		p, err := b.fencer().place(t.Context(), region.Owner{ID: "c"}, b.ask("devices", "auto"), b.devices, "")
		if err != nil || len(p.limits) != 1 || p.limits[0].GPU != b.devices[0].UUID || p.limits[0].Compute != 1000 {
			t.Fatalf("got %+v, %v", p.limits, err)
		}
	}
}

func TestPlacementGivesUpOnALockThatStaysHeld(t *testing.T) {
	b := newBench(t, 1)
	f := b.fencer()
	lock, err := f.Store.Lock(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer lock.Close()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := f.place(ctx, region.Owner{ID: "c"}, b.ask("devices", "auto"), b.devices, ""); err == nil || !strings.Contains(err.Error(), "locked") {
		t.Errorf("got %v", err)
	}
}

func TestAGPUThatDoesNotAnswerIsPassedOver(t *testing.T) {
	b := newBench(t, 2)
	f, warned := b.fencer(), ""
	f.Warn = func(_ region.Owner, err error) { warned += err.Error() }
	f.Use = func(_ context.Context, uuid gpu.UUID) (gpu.Use, error) {
		return gpu.Use{}, map[gpu.UUID]error{b.devices[0].UUID: errors.New("silent")}[uuid]
	}
	p, err := f.place(t.Context(), region.Owner{ID: "c"}, b.ask("devices", "auto"), b.devices, "")
	if err != nil || p.devices[0].Index != 1 || warned != "GPU 0: silent" {
		t.Errorf("got %v, %v, and the warning %q", p.devices, err, warned)
	}
}

func TestOnlyWhatALimitCoversIsNotOutside(t *testing.T) {
	self, err := region.FindProcess(os.Getpid())
	if err != nil {
		t.Fatal(err)
	}
	const gone = 1 << 30 // no process has this PID
	for limit, want := range map[uint64]uint64{8 * size.GiB: size.GiB, 3 * size.GiB: 2 * size.GiB, size.Unlimited: 5 * size.GiB} {
		b := newBench(t, 1)
		f := b.fencer()
		f.Use = func(context.Context, gpu.UUID) (gpu.Use, error) {
			return gpu.Use{Total: 5*size.GiB + processOverhead, ByPID: map[int]uint64{self.PID: 4 * size.GiB, gone: size.GiB}}, nil
		}
		// As a rootless container is, it is known only by its first process.
		if _, err := f.Store.Create(region.Owner{ID: "c", Init: self}, []region.Limit{{GPU: b.devices[0].UUID, Memory: limit}}, region.Policy{}); err != nil {
			t.Fatal(err)
		}
		if got := f.survey(t.Context(), b.devices, region.Region{}).cards[0].Outside; got != want {
			t.Errorf("with 4Gi held under a limit of %s, %s is outside; want %s", size.Format(limit), size.Format(got), size.Format(want))
		}
	}
}

// This is a decision with its files: the lock, every region's limits, and the new region.
func BenchmarkPlaceInAStore(b *testing.B) {
	for _, regions := range []int{250, 1000} {
		b.Run(fmt.Sprint(regions), func(b *testing.B) {
			machine := newBench(b, 16)
			f, req := machine.fencer(), machine.ask("devices", "auto", "milligpu", "125")
			for i := range regions {
				limit := region.Limit{GPU: machine.devices[i%16].UUID, Memory: 128 * size.MiB, Compute: 10}
				if _, err := f.Store.Create(region.Owner{ID: fmt.Sprint(i)}, []region.Limit{limit}, region.Policy{}); err != nil {
					b.Fatal(err)
				}
			}
			for b.Loop() {
				p, err := f.place(b.Context(), region.Owner{ID: "c"}, req, machine.devices, "")
				if err != nil || f.Store.Remove(p.region) != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
