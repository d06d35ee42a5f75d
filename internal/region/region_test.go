package region

import (
	"bytes"
	"encoding/binary"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/gpu"
)

var twoGPUs = []Limit{{GPU: gpu.UUID{1}, Memory: 4 << 30}, {GPU: gpu.UUID{2}, Memory: 1 << 30}}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newRegion(t *testing.T) (Store, Region) {
	t.Helper()
	store := must(NewStore(filepath.Join(t.TempDir(), "state")))
	return store, must(store.Create(Owner{ID: "a"}, twoGPUs, Policy{}))
}

func poke(r Region, offset int64, words ...uint64) {
	file := must(os.OpenFile(r.Path(LedgerFile), os.O_WRONLY, 0))
	defer file.Close()
	must(file.WriteAt(must(binary.Append(nil, binary.NativeEndian, words)), offset))
}

// The offsets are written out: running containers depend on them, so they may never change.
func TestReadsFormatVersion1(t *testing.T) {
	_, r := newRegion(t)
	wantLimits := make([]byte, 4096)
	copy(wantLimits, "GPUFLIMS\x01\x00\x00\x00\x02")
	wantLimits[64], wantLimits[64+16+4], wantLimits[128], wantLimits[128+16+3] = 1, 1, 2, 0x40
	if got := must(os.ReadFile(r.Path(LimitsFile))); !bytes.Equal(got, wantLimits) {
		t.Errorf("the limits file starts %x", got[:192])
	}
	if got := must(os.ReadFile(r.Path(LedgerFile))); len(got) != 33*36864 || !bytes.HasPrefix(got, []byte("GPUFLEDG\x01\x00\x00\x00\x02")) {
		t.Errorf("the ledger has %d bytes and starts %x", len(got), got[:16])
	}

	const second = 2 * 36864
	poke(r, 16, 3, 7)                      // slots used, claims
	poke(r, second, 50<<10|1, 60, 2, 9, 4) // head, peak, refusals, last refused, reclaimed
	poke(r, second+4096, 30, 10, 3, 3)     // slot 0 is dead
	poke(r, second+4096+32, 45, 5, 20, 7)  // slot 1 is alive, and behind the head
	holder := must(os.OpenFile(r.Path(LedgerFile), os.O_RDWR, 0))
	defer holder.Close()
	must(0, unix.FcntlFlock(holder.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: 1, Len: 1}))
	want := Usage{Processes: 1, Claims: 7, GPUs: []GPUUsage{
		{Limit: twoGPUs[0]},
		{Limit: twoGPUs[1], Used: 45 * 4096, Context: 20 * 4096, Managed: 7 * 4096, Stale: 20 * 4096, Peak: 60 * 4096, Refusals: 2, LastCause: CauseLimit, LastRefused: 9 * 4096, Reclaimed: 4 * 4096},
	}}
	if got := must(r.Usage()); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v\nwant %+v", got, want)
	}
}

func TestCreateAndRemoveCanBeRepeated(t *testing.T) {
	store, r := newRegion(t)
	poke(r, 24, 7)
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			if again, err := store.Create(Owner{ID: "a"}, twoGPUs, Policy{}); again != r || err != nil {
				t.Errorf("got %v, %v", again, err)
			}
		})
	}
	wg.Wait()
	if _, err := store.Create(Owner{ID: "a"}, twoGPUs[:1], Policy{}); err == nil || must(r.Usage()).Claims != 7 {
		t.Errorf("the region was replaced; error %v", err)
	}
	for range 2 {
		must(0, store.Remove(r))
	}
	if left := must(os.ReadDir(store.dir)); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestThePolicyIsStoredInFormatVersion1(t *testing.T) {
	store, plain := newRegion(t)
	r := must(store.Create(Owner{ID: "b"}, twoGPUs, Policy{Audit: true, Managed: ManagedDeny}))
	if got := must(os.ReadFile(r.Path(LimitsFile))); got[16] != 1 || got[24] != 2 || !r.IsAudited() || plain.IsAudited() {
		t.Errorf("the limits file starts %x", got[:32])
	}
}

func TestExitRecordsAreBounded(t *testing.T) {
	store, damaged := newRegion(t)
	for i := range MaxExits + 10 {
		must(store.Retire(must(store.Create(Owner{ID: strconv.Itoa(i)}, twoGPUs, Policy{}))))
	}
	must(0, os.Truncate(damaged.Path(LedgerFile), 3))
	must(store.Retire(damaged))
	if again := must(store.Retire(damaged)); again != nil || len(must(store.List())) > 0 {
		t.Errorf("a second Retire gave %v, and left %v", again, must(store.List()))
	}
	exits := must(store.Exits())
	if len(exits) != MaxExits || !strings.Contains(exits[0].Problem, "truncated") || exits[1].GPUs[1].GPU != twoGPUs[1].GPU || exits[MaxExits-1].Owner.ID != "11" {
		t.Errorf("got %d records, from %+v to %+v", len(exits), exits[0], exits[len(exits)-1])
	}
}

func TestScratchIsSparedWhileARegionIsBeingMade(t *testing.T) {
	store, _ := newRegion(t)
	must(os.MkdirTemp(store.dir, scratchPrefix))
	maker := must(LockDir(store.dir, unix.LOCK_SH))
	for _, want := range []int{2, 1} {
		must(0, store.RemoveScratch())
		if got := must(os.ReadDir(store.dir)); len(got) != want {
			t.Errorf("got %v; want %d entries", got, want)
		}
		maker.Close()
	}
}

func TestModesIgnoreTheUmask(t *testing.T) {
	defer unix.Umask(unix.Umask(0o077))
	_, r := newRegion(t)
	for file, want := range map[string]os.FileMode{".": 0o700, "..": 0o711, LimitsFile: 0o644, LedgerFile: 0o666} {
		if got := must(os.Stat(r.Path(file))).Mode().Perm(); got != want {
			t.Errorf("%s has mode %v", file, got)
		}
	}
}

func TestAStateDirectoryThatOthersCanChangeIsRefused(t *testing.T) {
	dir := t.TempDir()
	must(0, os.Chmod(dir, 0o777))
	if _, err := must(NewStore(dir)).Create(Owner{ID: "a"}, twoGPUs, Policy{}); err == nil || !strings.Contains(err.Error(), "writable by other users") {
		t.Errorf("got %v", err)
	}
}

func FuzzIDsStayInTheStore(f *testing.F) {
	for _, id := range []string{"abc123", "", ".", "..", "../../etc", "/etc", "a/b", "a\x00b", "a\n", scratchPrefix + "a", strings.Repeat("x", 5000)} {
		f.Add(id)
	}
	f.Fuzz(func(t *testing.T, id string) {
		store := must(NewStore(filepath.Join(t.TempDir(), "state")))
		r := must(store.Create(Owner{ID: id}, twoGPUs, Policy{}))
		if filepath.Dir(r.Dir) != store.dir || !slices.Equal(must(store.List()), []Region{r}) || r == store.Region(id+"x") {
			t.Errorf("%q is at %q", id, r.Dir)
		}
	})
}

func FuzzLedger(f *testing.F) {
	f.Add([]byte{}, []byte{}, uint32(0))
	f.Add(bytes.Repeat([]byte{0xff}, 16), bytes.Repeat([]byte{0xff, 0xff, 0, 0xff, 0xff}, 1000), uint32(1<<20))
	f.Add([]byte{2}, []byte{1, 2, 3}, uint32(41000))
	f.Fuzz(func(t *testing.T, counts, books []byte, length uint32) {
		content := make([]byte, gpusOffset+2*gpuLedgerSize)
		n := copy(content, bytesOf(new(newHeader(ledgerMagic, 2))))
		copy(content[n:], counts)
		copy(content[gpusOffset:], books)
		whole := int(length) >= len(content)
		usage, err := readLedger(bytes.NewReader(content[:min(int(length), len(content))]), twoGPUs, func(slot int) bool { return slot%2 == 0 }, true)
		if err != nil && whole || err == nil && (usage.Processes > maxSlots || len(usage.GPUs) != 2 || usage.GPUs[1].Limit != twoGPUs[1] || max(usage.GPUs[0].Context, usage.GPUs[0].Managed) > usage.GPUs[0].Used) {
			t.Errorf("got %+v, %v", usage, err)
		}
	})
}
