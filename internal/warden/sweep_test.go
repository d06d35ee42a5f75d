package warden

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/fence"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
	"github.com/gpufence/gpufence/internal/size"
	"github.com/gpufence/gpufence/internal/status"
)

// finds sweeps twice, and checks which findings that adds.
func (b *bench) finds(want ...status.Kind) {
	b.Helper()
	b.logs.Reset()
	b.Sweep(b.Context())
	b.Sweep(b.Context())
	var got []status.Kind
	for _, entry := range b.logs.AllEntries() {
		if k, ok := entry.Data["finding"].(status.Kind); ok && entry.Level == logrus.WarnLevel {
			got = append(got, k)
		}
	}
	if !slices.Equal(got, want) {
		b.Errorf("found %v; want %v", got, want)
	}
}

func (b *bench) driverWasAsked(want ...string) {
	b.Helper()
	if !slices.Equal(b.gpus.limited, want) {
		b.Errorf("the driver was asked for %q; want %q", b.gpus.limited, want)
	}
}

func (b *bench) holds(pid int, bytes uint64) {
	b.gpus.use = gpu.Use{Total: bytes, ByPID: map[int]uint64{pid: bytes}}
}

// asking is a running container that asked for 1Gi.
func (b *bench) asking(id string) Container {
	req, err := request.Annotations{Pod: map[string]string{request.MemoryKey: "1Gi"}}.Request()
	b.ok(err)
	return Container{Running: true, Container: fence.Container{
		Owner:   region.Owner{ID: id, Adapter: "nri", Runtime: "r", Cgroup: "/" + id},
		Request: req, Devices: []specs.LinuxDevice{{Path: "/dev/nvidia0", Type: "c", Major: 195}},
	}}
}

func (b *bench) restart() { b.Warden = New(b.config, b.fencer, b.gpus, b.log) }

func (b *bench) poke(name string, offset int64, word uint64) {
	file, err := os.OpenFile(b.fencer.Store.Region("a").Path(name), os.O_WRONLY, 0)
	b.ok(err)
	defer file.Close()
	_, err = file.WriteAt(binary.LittleEndian.AppendUint64(nil, word), offset)
	b.ok(err)
}

func TestAnUnfencedContainerIsKilledUnlessAnAuditLetItIn(t *testing.T) {
	for spared, want := range map[bool]string{true: "signal: terminated", false: "signal: killed"} {
		b := newBench(t)
		if spared {
			b.ok(b.Spare(b.asking("a").Container))
		}
		b.config.OverLimit = config.Kill
		b.restart()
		b.ok(b.Adopt("nri", "r", []Container{b.asking("a")}))
		process := exec.Command("sleep", "60")
		b.ok(process.Start())
		b.setProcs("a", fmt.Sprintln(process.Process.Pid))
		b.holds(process.Process.Pid, 2*size.GiB)
		b.setDriverLimits(t.Context())
		b.finds(status.Unfenced, status.OverLimit)
		b.driverWasAsked()
		_ = process.Process.Signal(syscall.SIGTERM)
		if got := process.Wait(); got.Error() != want {
			t.Errorf("spared %v: got %v; want %s", spared, got, want)
		}
	}
}

func TestAnAuditsMarkGoesWithItsContainer(t *testing.T) {
	b := newBench(t)
	foreign := b.asking("foreign")
	foreign.Owner.Runtime = "another"
	for _, c := range []Container{b.asking("stopped"), b.asking("missed"), b.asking("living"), foreign} {
		b.ok(b.Spare(c.Container))
	}
	b.restart()
	b.ok(b.Adopt("nri", "r", []Container{b.asking("stopped"), b.asking("living")}))
	b.Stopped("stopped")
	b.releaseStopped()
	if left, _ := b.marks().List(); !slices.Equal(left, []region.Region{b.marks().Region("foreign"), b.marks().Region("living")}) {
		t.Errorf("left: %v", left)
	}
}

func TestAMissingCgroupIsReportedWhileItsContainerRuns(t *testing.T) {
	b := newBench(t)
	for _, id := range []string{"a", "empty", "stopped"} {
		b.create(id, region.Policy{})
	}
	b.setProcs("empty", "")
	b.Started("empty")
	b.Started("stopped")
	b.Stopped("stopped")
	b.finds()
	b.Started("a")
	b.finds(status.NoCgroup)
}

func TestASweepGoesOnWithoutAHungGPU(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		b.gpus.stuck = true
		c := b.asking("a")
		c.Fenced = true
		_, err := b.fencer.Store.Create(c.Owner, []region.Limit{{GPU: stuckUUID, Memory: size.GiB}, {GPU: uuid, Memory: size.GiB}}, region.Policy{})
		b.ok(err)
		b.Track(c)
		b.setProcs("a", fmt.Sprintln(os.Getpid()))
		b.holds(os.Getpid(), 2*size.GiB)
		b.setDriverLimits(t.Context())
		b.driverWasAsked("a 1Gi")
		b.finds(status.NoAnswer, status.OverLimit, status.NoSlot)
	})
}

func TestASweepGoesOnWithoutAListOfGPUs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t)
		b.gpus.hung = make(chan struct{}, 100)
		b.Track(b.asking("a"))
		b.setProcs("a", "")
		b.finds(status.Unfenced, status.NoAnswer)
	})
}

func TestAZombieAccountsForNoMemory(t *testing.T) {
	b := newBench(t)
	b.create("a", region.Policy{})
	parent := exec.Command("sleep", "60")
	b.ok(parent.Start())
	defer func() { _ = parent.Wait() }()
	b.holds(parent.Process.Pid, size.GiB)
	b.finds()
	b.ok(parent.Process.Kill())
	for errors.Is(unix.Waitid(unix.P_PID, parent.Process.Pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
		continue
	}
	b.finds(status.NoOwner)
}

func TestAFailedDriverLimitIsRetriedAndLoggedOnce(t *testing.T) {
	b := newBench(t)
	b.create("a", region.Policy{})
	b.setProcs("a", "")
	b.Started("a")
	b.gpus.refusal = errors.New("busy")
	b.setDriverLimits(t.Context())
	b.Sweep(t.Context())
	if entries := b.logs.AllEntries(); len(entries) != 1 {
		t.Errorf("logged %d lines", len(entries))
	}
	b.gpus.refusal = nil
	b.finds()
	b.driverWasAsked("a 1Gi", "a 1Gi", "a 1Gi")
}

func TestADriverWithoutLimitsIsAskedOnce(t *testing.T) {
	b := newBench(t)
	b.create("a", region.Policy{})
	b.setProcs("a", "")
	b.Started("a")
	b.gpus.refusal = errors.ErrUnsupported
	b.finds()
	b.driverWasAsked("a 1Gi")
}

func TestALimitThatIsLoweredInPlaceIsFollowed(t *testing.T) {
	b := newBench(t)
	b.create("a", region.Policy{})
	b.setProcs("a", fmt.Sprintln(os.Getpid()))
	b.Started("a")
	b.holds(os.Getpid(), size.GiB)
	b.finds(status.NoSlot)
	b.poke(region.LimitsFile, 64+16, 512*size.MiB)
	b.finds(status.OverLimit)
	b.driverWasAsked("a 1Gi", "a 512Mi")
}

func TestAnotherAdaptersRegionIsNeverReleased(t *testing.T) {
	b := newBench(t)
	for id, adapter := range map[string]string{"listed": "cdi", "stopped": "cdi", "unlisted": "podman"} {
		_, err := b.fencer.Store.Create(region.Owner{ID: id, Adapter: adapter, Runtime: "r"}, nil, region.Policy{})
		b.ok(err)
	}
	b.ok(b.Adopt("nri", "r", []Container{b.asking("listed")}))
	b.Stopped("listed")
	b.Stopped("stopped")
	if b.releaseStopped(); b.regions() != 3 {
		t.Errorf("%d are left", b.regions())
	}
}

func TestAShareThatIsNotHeldIsReported(t *testing.T) {
	const compute, blind = 64 + 24, 9*4096 + 64 + 16 // of the first GPU
	b := newBench(t)
	b.create("a", region.Policy{})
	b.poke(region.LedgerFile, blind, 2)
	b.finds()
	b.poke(region.LimitsFile, compute, 300)
	b.finds(status.InexactCap)
	b.poke(region.LedgerFile, blind, 3)
	b.finds(status.LostCap)
}
