package placement

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/size"
)

func emptyCards(count int) []Card {
	cards := make([]Card, count)
	for i := range cards {
		cards[i].Device = gpu.Device{Index: i, UUID: gpu.UUID{byte(i + 1)}, Total: 16 * size.GiB, Usable: 16 * size.GiB, NUMANode: i / 2}
	}
	return cards
}

func gibs(n uint64) size.Size { return size.Size{Bytes: n * size.GiB} }

func TestChoose(t *testing.T) {
	reserve := func(i int, gib, milligpu uint64) func([]Card) {
		return func(c []Card) {
			c[i].Reserved = region.Reservation{Memory: gib * size.GiB, Milligpu: milligpu, Tenants: 1}
		}
	}
	four := Demand{Memory: gibs(4), Milligpu: 250}
	for name, c := range map[string]struct {
		policy Policy
		state  func([]Card)
		demand Demand
		want   string
	}{
		"pack takes the fullest":    {Policy{}, reserve(2, 8, 0), four, "[2]"},
		"spread takes the emptiest": {Policy{Spread: true}, reserve(0, 8, 0), four, "[1]"},
		"milligpu breaks a tie":     {Policy{}, reserve(3, 0, 500), four, "[3]"},
		"memory must fit":           {Policy{}, reserve(0, 13, 0), four, "[1]"},
		"milligpu must fit":         {Policy{}, reserve(0, 1, 800), four, "[1]"},
		"an exact fit":              {Policy{}, reserve(1, 12, 750), four, "[1]"},
		"a ratio makes room":        {Policy{Overcommit: 1.5}, reserve(1, 20, 0), four, "[1]"},
		"a ratio makes no milligpu": {Policy{Overcommit: 1.5}, reserve(0, 1, 800), four, "[1]"},
		"outside memory counts":     {Policy{}, func(c []Card) { c[0].Outside = 13 * size.GiB }, four, "[1]"},
		"NUMA comes before packing": {Policy{}, reserve(0, 8, 0), Demand{Memory: gibs(4), Nodes: []int{1}}, "[2]"},
		"NUMA is only a preference": {Policy{}, reserve(2, 16, 0), Demand{Memory: gibs(4), Nodes: []int{1}, Count: 2}, "[3 0]"},
		"whole GPUs are untouched":  {Policy{}, reserve(1, 1, 0), Demand{Memory: size.Size{Share: size.Whole}, Milligpu: 1000, Count: 3}, "[0 2 3]"},
		"a free exclusive GPU":      {Policy{}, func(c []Card) { c[0].Mode = gpu.Exclusive }, four, "[0]"},
		"an exclusive GPU is for one": {Policy{}, func(c []Card) {
			c[0].Mode, c[0].Reserved.Tenants, c[1].Mode, c[1].Busy = gpu.Exclusive, 1, gpu.Exclusive, true
		}, four, "[2]"},
		"prohibited and lost": {Policy{}, func(c []Card) { c[0].Mode, c[1].Problem = gpu.Prohibited, errors.New("lost") }, four, "[2]"},
	} {
		cards := emptyCards(4)
		c.state(cards)
		for range 2 {
			chosen, err := c.policy.Choose(cards, c.demand)
			var got []int
			for _, device := range chosen {
				got = append(got, device.Index)
			}
			if fmt.Sprint(got) != c.want || err != nil {
				t.Errorf("%s: got %v, %v; want %s", name, got, err, c.want)
			}
			slices.Reverse(cards)
		}
	}
}

func TestNoFitShowsEachCard(t *testing.T) {
	cards := emptyCards(4)
	cards[0].Reserved.Memory, cards[0].Outside, cards[1].Reserved.Milligpu, cards[2].Mode = 10*size.GiB, 3*size.GiB, 900, gpu.Prohibited
	_, err := Policy{}.Choose(cards, Demand{Memory: gibs(4), Milligpu: 250, Count: 2})
	for _, part := range []string{
		"2 GPUs are wanted, and room is on 1", "GPU 0: 4Gi wanted, 3Gi free (of 16Gi, 10Gi is reserved and 3Gi in use outside",
		"GPU 1: 250 milligpu wanted, 100 free", "GPU 2: its compute mode is Prohibited", "GPU 3: fits",
	} {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("%q is not in: %v", part, err)
		}
	}
}

func TestFractionsOfOneCardAllFit(t *testing.T) {
	random := rand.New(rand.NewPCG(6, 1))
	for range 200 {
		cards := emptyCards(1)
		cards[0].Usable -= random.Uint64N(size.GiB)
		for left := uint64(1000); left > 0; {
			milligpu := 10 * (1 + random.Uint64N(left/10))
			demand := Demand{Memory: size.Size{Share: milligpu * 1000}, Milligpu: milligpu}
			if _, err := (Policy{}).Choose(cards, demand); err != nil {
				t.Fatalf("%d of the last %d: %v", milligpu, left, err)
			}
			bytes, _ := limitOn(demand.Memory, cards[0].Device)
			cards[0].Reserved, left = cards[0].Reserved.With(region.Limit{Memory: bytes, Compute: milligpu}), left-milligpu
		}
	}
}

func TestNodesOf(t *testing.T) {
	sys := fstest.MapFS{
		"devices/system/node/node0/cpulist": {Data: []byte("0-3,8-11\n")},
		"devices/system/node/node1/cpulist": {Data: []byte("4-7,12\n")},
		"devices/system/node/node2/cpulist": {Data: []byte("\n")},
	}
	for cpus, want := range map[string]string{"": "[]", "9": "[0]", "\t12": "[1]", "3-4": "[0 1]", "1, 5-6": "[0 1]", "13-99": "[]", "x,-": "[]"} {
		if got := fmt.Sprint(NodesOf(sys, cpus)); got != want {
			t.Errorf("%q: got %s, want %s", cpus, got, want)
		}
	}
}

func TestPercentsAreNeverZero(t *testing.T) {
	for limit, want := range map[region.Limit]string{
		{Memory: size.MiB, Compute: 1}: "1 1", {Memory: 4*size.GiB - overhead, Compute: 250}: "25 25", {Memory: size.Unlimited}: "100 100",
	} {
		if got := fmt.Sprint(Percents(limit, emptyCards(1)[0].Device)); got != want {
			t.Errorf("%+v: got %s, want %s", limit, got, want)
		}
	}
}

// Each decision sums 1,000 reservations on 16 GPUs anew, as it does from a store.
func BenchmarkDecision(b *testing.B) {
	var devices []gpu.Device
	for _, card := range emptyCards(16) {
		devices = append(devices, card.Device)
	}
	random, limits := rand.New(rand.NewPCG(6, 3)), make([]region.Limit, 1000)
	for i := range limits {
		limits[i] = region.Limit{GPU: devices[random.IntN(len(devices))].UUID, Memory: 128 * size.MiB, Compute: 10}
	}
	for b.Loop() {
		if _, err := (Policy{}).Choose(Cards(devices, region.Sum(limits)), Demand{Memory: gibs(2), Milligpu: 125, Nodes: []int{3}}); err != nil {
			b.Fatal(err)
		}
	}
}
