package fence

import (
	"context"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/placement"
	"github.com/gpufence/gpufence/internal/region"
)

// Cards returns what is on some GPUs, in their order, for an allocator that keeps its own books. It
// reserves nothing.
func (f *Fencer) Cards(ctx context.Context, devices []gpu.Device) ([]placement.Card, error) {
	return f.cards(f.survey(ctx, devices, region.Region{}), region.Region{})
}
