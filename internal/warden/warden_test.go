package warden

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/sirupsen/logrus/hooks/test"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/fence"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/size"
)

// The tests in e2e cover the warden under containerd. These cover what is hard to bring about there.

type fakeGPUs struct {
	use     gpu.Use
	hung    chan struct{} // if set, NVML never answers, and says so here
	stuck   bool          // a GPU that never answers comes first
	refusal error         // of LimitCgroup
	limited []string
}

var uuid, stuckUUID = gpu.UUID{1}, gpu.UUID{2}

func (f *fakeGPUs) Devices(ctx context.Context) ([]gpu.Device, error) {
	if f.hung != nil {
		f.hung <- struct{}{}
		<-ctx.Done()
		return nil, ctx.Err()
	}
	devices := []gpu.Device{{UUID: uuid, Total: 16 * size.GiB, Usable: 16 * size.GiB}}
	if f.stuck {
		return append([]gpu.Device{{UUID: stuckUUID, Minor: 1, Total: size.GiB}}, devices...), nil
	}
	return devices, nil
}

func answer(ctx context.Context, asked gpu.UUID) error {
	if asked == stuckUUID {
		<-ctx.Done()
	}
	return ctx.Err()
}

func (f *fakeGPUs) Use(ctx context.Context, asked gpu.UUID) (gpu.Use, error) {
	return f.use, answer(ctx, asked)
}

func (f *fakeGPUs) LimitCgroup(ctx context.Context, asked gpu.UUID, dir string, bytes uint64) error {
	if err := answer(ctx, asked); err != nil {
		return err
	}
	f.limited = append(f.limited, fmt.Sprint(filepath.Base(dir), " ", size.Format(bytes)))
	return f.refusal
}

type bench struct {
	*testing.T
	*Warden
	gpus *fakeGPUs
	logs *test.Hook
}

func newBench(t *testing.T) *bench {
	t.Helper()
	settings := config.Default()
	settings.StateDir, settings.CgroupRoot, settings.SweepInterval = filepath.Join(t.TempDir(), "state"), t.TempDir(), time.Millisecond
	b := &bench{T: t, gpus: &fakeGPUs{}}
	b.ok(os.WriteFile(filepath.Join(settings.CgroupRoot, "cgroup.controllers"), nil, 0o644))
	fencer, err := fence.New(settings, b.gpus.Devices)
	b.ok(err)
	log, logs := test.NewNullLogger()
	b.Warden, b.logs = New(settings, fencer, b.gpus, log), logs
	return b
}

func (b *bench) ok(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func (b *bench) setProcs(id, pids string) {
	dir := filepath.Join(b.config.CgroupRoot, id, "inner")
	b.ok(os.MkdirAll(dir, 0o755))
	b.ok(os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(pids), 0o644))
}

func (b *bench) create(id string, policy region.Policy) {
	owner := region.Owner{ID: id, Cgroup: "/" + id}
	_, err := b.fencer.Store.Create(owner, []region.Limit{{GPU: uuid, Memory: size.GiB}}, policy)
	b.ok(err)
	b.Track(Container{Container: fence.Container{Owner: owner}, Fenced: true})
}

func (b *bench) regions() int {
	regions, err := b.fencer.Store.List()
	b.ok(err)
	return len(regions)
}

func TestAStoppedContainerIsKeptUntilItsProcessesAreGone(t *testing.T) {
	b := newBench(t)
	b.create("a", region.Policy{})
	b.setProcs("a", "7\n")
	b.Stopped("a")
	if b.releaseStopped() != 1 || b.regions() != 1 {
		t.Fatal("released with a process left")
	}
	b.setProcs("a", "")
	if b.releaseStopped() != 0 || b.regions() != 0 {
		t.Fatal("not released")
	}
}

func TestAHungNVMLHoldsUpNoRelease(t *testing.T) {
	b := newBench(t)
	b.gpus.hung = make(chan struct{}, 100)
	b.create("a", region.Policy{})
	go b.Warden.Run(t.Context())
	<-b.gpus.hung
	b.Stopped("a")
	for b.regions() > 0 { // the test's time limit catches a failure
		time.Sleep(time.Millisecond)
	}
}

func TestTheDriversLimitIsSetOnceForEachRunningContainer(t *testing.T) {
	b := newBench(t)
	b.create("created", region.Policy{})
	b.create("running", region.Policy{})
	b.create("audited", region.Policy{Audit: true})
	b.Started("running")
	b.Started("audited")
	b.setDriverLimits(t.Context())
	b.setDriverLimits(t.Context())
	if got := fmt.Sprint(b.gpus.limited); got != "[running 1Gi]" {
		t.Errorf("got %s", got)
	}
}

func TestOnlyWhatIsSeenTwiceRunningIsReportedAndOnlyOnce(t *testing.T) {
	b := newBench(t)
	b.create("a", region.Policy{})
	b.setProcs("a", fmt.Sprintln(os.Getpid()))
	for i, step := range []struct {
		gib  uint64
		want string
	}{
		{2, "[]"}, {0, "[]"}, {2, "[]"}, {2, "[over-limit no-slot]"}, {2, "[]"}, {1, "[over-limit]"},
	} {
		b.gpus.use = gpu.Use{Total: step.gib * size.GiB, ByPID: map[int]uint64{os.Getpid(): step.gib * size.GiB}}
		b.logs.Reset()
		b.Sweep(t.Context())
		kinds := []any{}
		for _, entry := range b.logs.AllEntries() {
			kinds = append(kinds, entry.Data["finding"])
		}
		if got := fmt.Sprint(kinds); got != step.want {
			t.Errorf("sweep %d logged %s; want %s", i, got, step.want)
		}
	}
}
