package monitor

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/warden"
)

type noGPUs struct{}

func (noGPUs) Devices(context.Context) ([]gpu.Device, error)         { return nil, nil }
func (noGPUs) Use(context.Context, gpu.UUID) (gpu.Use, error)        { return gpu.Use{}, nil }
func (noGPUs) Utilization(context.Context, gpu.UUID) (uint32, error) { return 0, nil }

// BenchmarkScrape is for profiling; make scale measures the real thing.
func BenchmarkScrape(b *testing.B) {
	settings := config.Config{StateDir: b.TempDir(), CgroupRoot: b.TempDir()}
	store, err := region.NewStore(settings.StateDir)
	for i := 0; i < 250 && err == nil; i++ {
		owner := region.Owner{ID: fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, i))), Name: fmt.Sprint("ml/train/c", i)}
		_, err = store.Create(owner, []region.Limit{{GPU: gpu.UUID{1}, Memory: 1 << 30}}, region.Policy{})
	}
	if err != nil {
		b.Fatal(err)
	}
	m, err := New(settings, noGPUs{}, func() warden.Stats { return warden.Stats{} })
	if err != nil {
		b.Fatal(err)
	}
	handler, request := m.Handler(), httptest.NewRequest(http.MethodGet, "/metrics", nil)
	request.Header.Set("Accept-Encoding", "gzip")
	b.ReportAllocs()
	for b.Loop() {
		handler.ServeHTTP(httptest.NewRecorder(), request)
	}
}
