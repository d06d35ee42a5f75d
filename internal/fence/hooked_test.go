package fence

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
	"github.com/gpufence/gpufence/internal/size"
)

var hookedGPUs = []gpu.Device{
	{UUID: gpu.UUID{1}, Total: 16 * size.GiB, Usable: 16 * size.GiB},
	{UUID: gpu.UUID{2}, Index: 1, Problem: errors.New("broken")},
	{UUID: gpu.UUID{3}, Index: 2, Total: 4 * size.GiB, Usable: 4 * size.GiB},
}

func hookedFencer(t *testing.T) (*Fencer, func(region.Owner, ...region.Limit) region.Region) {
	t.Helper()
	f, err := New(config.Config{StateDir: t.TempDir()}, func(context.Context) ([]gpu.Device, error) { return hookedGPUs, nil })
	if err != nil {
		t.Fatal(err)
	}
	return f, func(owner region.Owner, limits ...region.Limit) region.Region {
		r, err := f.Store.Create(owner, limits, region.Policy{})
		if err != nil {
			t.Fatal(err)
		}
		return r
	}
}

func TestLowerTakesTheLowestOfEachFigureOnEachGPU(t *testing.T) {
	f, create := hookedFencer(t)
	r := create(region.Owner{ID: "c"}, region.Limit{GPU: gpu.UUID{3}, Memory: 3 * size.GiB}, region.Limit{GPU: gpu.UUID{1}, Memory: 3 * size.GiB, Compute: 100})
	req, _ := request.Annotations{Container: map[string]string{request.MilligpuKey: "500"}}.Request()
	if err := f.Lower(t.Context(), r, req); err != nil {
		t.Fatal(err)
	}
	want := []region.Limit{{GPU: gpu.UUID{3}, Memory: 2016 * size.MiB, Compute: 500}, {GPU: gpu.UUID{1}, Memory: 3 * size.GiB, Compute: 100}}
	if got, err := r.Limits(); !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

func TestCollectTakesOnlyItsOwnOrphansAndEachOnce(t *testing.T) {
	f, create := hookedFencer(t)
	living, err := region.FindProcess(os.Getpid())
	if err != nil {
		t.Fatal(err)
	}
	earlier := region.Process{PID: living.PID, Started: living.Started - 1}
	age := func(r region.Region) {
		if err := os.Chtimes(r.Dir, time.Time{}, time.Now().Add(-createTime-time.Second)); err != nil {
			t.Fatal(err)
		}
	}
	age(create(region.Owner{ID: "alive", Adapter: "ours", Init: living}))
	create(region.Owner{ID: "being-created", Adapter: "ours"})
	age(create(region.Owner{ID: "theirs", Adapter: "other"}))
	create(region.Owner{ID: "pid-reused", Adapter: "ours", Init: earlier})
	age(create(region.Owner{ID: "never-created", Adapter: "ours"}))
	create(region.Owner{ID: "stopped", Adapter: "ours", Init: living})

	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			if err := errors.Join(f.ReleaseFor("ours", "stopped"), f.ReleaseFor("ours", "theirs"), f.Collect("ours")); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	want := []region.Region{f.Store.Region("alive"), f.Store.Region("being-created"), f.Store.Region("theirs")}
	if got, err := f.Store.List(); !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
	if exits, err := f.Store.Exits(); len(exits) != 3 {
		t.Errorf("got the exit records %+v, %v; want 3", exits, err)
	}
}
