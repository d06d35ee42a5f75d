package fence

import (
	"strings"
	"testing"

	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
	"github.com/gpufence/gpufence/internal/size"
)

func (b *bench) set(f *Fencer, id, memory, compute string) error {
	var sources request.Sources
	if memory != "" {
		sources.Memory = request.Source{Key: region.SetMemory, Value: memory}
	}
	if compute != "" {
		sources.Compute = request.Source{Key: region.SetCompute, Value: compute}
	}
	req, err := sources.Request()
	if err == nil {
		_, err = f.Set(b.Context(), f.Store.Region(id), req, false)
	}
	return err
}

func (b *bench) create(f *Fencer, owner region.Owner, memory, compute uint64) {
	if _, err := f.Store.Create(owner, []region.Limit{{GPU: b.devices[0].UUID, Memory: memory, Compute: compute}}, region.Policy{}); err != nil {
		b.Fatal(err)
	}
}

func TestSetCannotOverbookByWayOfNone(t *testing.T) {
	b := newBench(t, 1)
	f := b.fencer()
	b.create(f, region.Owner{ID: "placed", Origins: region.Origins{Devices: request.Source{Key: request.DevicesKey}}}, 15*size.GiB, 700)
	b.create(f, region.Owner{ID: "unlimited"}, size.Unlimited, 0)
	for _, c := range [][4]string{{"placed", "none", "", "write 100%"}, {"unlimited", "2Gi", "", "ask for less"}, {"unlimited", "", "40%", "ask for less"}} {
		if err := b.set(f, c[0], c[1], c[2]); err == nil || !strings.Contains(err.Error(), c[3]) {
			t.Errorf("%q: got %v", c, err)
		}
	}
	if err := b.set(f, "unlimited", "1Gi", "30%"); err != nil {
		t.Errorf("what fits was refused: %v", err)
	}
}

func TestAResumedRequestHasWhatWasSetAndKeepsAFence(t *testing.T) {
	asked := request.Request{ByIndex: map[int]request.Amounts{0: {Memory: size.Size{Bytes: 8 * size.GiB}, Compute: 300}}}
	for memory, c := range map[string]struct {
		asked request.Request
		want  request.Amounts
	}{
		"2Gi":  {asked, request.Amounts{Memory: size.Size{Bytes: 2 * size.GiB}, Compute: 300}},
		"none": {request.Request{Memory: size.Size{Bytes: size.GiB}}, request.Amounts{Memory: size.Size{Bytes: size.Unlimited}}},
	} {
		b := newBench(t, 1)
		f := b.fencer()
		b.create(f, region.Owner{ID: "c"}, 8*size.GiB, 0)
		if err := b.set(f, "c", memory, ""); err != nil {
			t.Fatal(err)
		}
		if _, err := f.Release("c"); err != nil {
			t.Fatal(err)
		}
		if got := f.Resume("c", c.asked).On(0); got != c.want {
			t.Errorf("after %s: got %+v, want %+v", memory, got, c.want)
		}
	}
}
