package store

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpufence/gpufence/internal/allocation"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/region"
)

var twoGPUs = []region.Limit{{GPU: gpu.UUID{1}, Memory: 4 << 30}, {GPU: gpu.UUID{2}, Memory: 1 << 30}}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func ownerOf(id string, limits []region.Limit) allocation.Owner {
	return allocation.Owner{ID: id, Allocation: allocation.Allocation{Allocator: allocation.Runtime, Limits: limits}}
}

func newRegion(t *testing.T) (Store, region.Region) {
	t.Helper()
	store := must(New(filepath.Join(t.TempDir(), "state")))
	return store, must(store.Create(ownerOf("a", twoGPUs), region.Policy{}))
}

func retire(t *testing.T, store Store, r region.Region) {
	t.Helper()
	fence := must(Lock(t.Context(), r))
	defer fence.Unlock()
	must(store.Retire(fence))
}

func poke(r region.Region, offset int64, words ...uint64) {
	file := must(os.OpenFile(r.Path(region.LedgerFile), os.O_WRONLY, 0))
	defer file.Close()
	must(file.WriteAt(must(binary.Append(nil, binary.NativeEndian, words)), offset))
}

func TestTheOwnerCacheSeesEveryChange(t *testing.T) {
	store, r := newRegion(t)
	expect := func(want string, fails bool) {
		t.Helper()
		owners, err := store.Owners()
		var got []string
		for _, owner := range owners {
			got = append(got, owner.ID+":"+owner.Name)
		}
		if strings.Join(got, " ") != want || (err != nil) != fails {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
	}
	other := must(store.Create(ownerOf("b", twoGPUs), region.Policy{}))
	for _, name := range []string{"x", "y", "z"} { // Each file has the size of the one before.
		fence := must(Lock(t.Context(), r))
		fence.Owner.Name = name
		must(0, fence.Save())
		fence.Unlock()
		expect("a:"+name+" b:", false)
	}
	retire(t, store, r)
	expect("b:", false)
	must(0, os.WriteFile(other.Path(ownerFile), []byte("{"), 0o600))
	expect("", true)
	expect("", true)
}

func TestCreateAndRemoveCanBeRepeated(t *testing.T) {
	store, r := newRegion(t)
	poke(r, 24, 7)
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			if again, err := store.Create(ownerOf("a", twoGPUs), region.Policy{}); again != r || err != nil {
				t.Errorf("got %v, %v", again, err)
			}
		})
	}
	wg.Wait()
	_, err := store.Create(ownerOf("a", twoGPUs[:1]), region.Policy{})
	if err == nil || must(r.Usage()).Claims != 7 {
		t.Errorf("the region was replaced; error %v", err)
	}
	for range 2 {
		must(0, store.Remove(r))
	}
	if left := must(os.ReadDir(store.regionsDir())); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestExitRecordsAreBounded(t *testing.T) {
	store, damaged := newRegion(t)
	for i := range MaxRecords + 10 {
		retire(t, store, must(store.Create(ownerOf(strconv.Itoa(i), twoGPUs), region.Policy{})))
	}
	must(0, os.Truncate(damaged.Path(region.LedgerFile), 3))
	retire(t, store, damaged)
	if _, again := Lock(t.Context(), damaged); !errors.Is(again, fs.ErrNotExist) || len(must(store.List())) > 0 {
		t.Errorf("locking it again gave %v, and left %v", again, must(store.List()))
	}
	exits := must(store.Exits())
	if len(exits) != MaxRecords || !strings.Contains(exits[0].Problem, "truncated") ||
		exits[1].GPUs[1].GPU != twoGPUs[1].GPU || exits[MaxRecords-1].Owner.ID != "11" {
		t.Errorf("got %d records, from %+v to %+v", len(exits), exits[0], exits[len(exits)-1])
	}
}

func TestScratchIsSparedWhileARegionIsBeingMade(t *testing.T) {
	store, _ := newRegion(t)
	beingMade := must(os.MkdirTemp(store.dir, scratchPrefix))
	abandoned := must(os.MkdirTemp(store.dir, scratchPrefix))
	must(0, os.Chtimes(abandoned, time.Time{}, time.Now().Add(-2*gpu.StartTimeout)))
	must(os.MkdirTemp(store.regionsDir(), scratchPrefix))
	must(0, store.RemoveScratch())
	if got := append(scratchIn(store.dir), scratchIn(store.regionsDir())...); !slices.Equal(got, []string{beingMade}) {
		t.Errorf("%q is left; want only %q", got, beingMade)
	}
}

func TestModesIgnoreTheUmask(t *testing.T) {
	defer unix.Umask(unix.Umask(0o077))
	_, r := newRegion(t)
	modes := map[string]os.FileMode{".": 0o700, "..": 0o711, region.LimitsFile: 0o644, region.LedgerFile: 0o666}
	for file, want := range modes {
		if got := must(os.Stat(r.Path(file))).Mode().Perm(); got != want {
			t.Errorf("%s has mode %v", file, got)
		}
	}
}

func TestAStateDirectoryThatOthersCanChangeIsRefused(t *testing.T) {
	dir := t.TempDir()
	must(0, os.Chmod(dir, 0o777))
	_, err := must(New(dir)).Create(ownerOf("a", twoGPUs), region.Policy{})
	if err == nil || !strings.Contains(err.Error(), "writable by other users") {
		t.Errorf("got %v", err)
	}
}

func FuzzIDsStayInTheStore(f *testing.F) {
	for _, id := range []string{
		"abc123", "", ".", "..", "../../etc", "/etc", "a/b", "a\x00b", "a\n",
		scratchPrefix + "a", strings.Repeat("x", 5000),
	} {
		f.Add(id)
	}
	f.Fuzz(func(t *testing.T, id string) {
		store := must(New(filepath.Join(t.TempDir(), "state")))
		r := must(store.Create(ownerOf(id, twoGPUs), region.Policy{}))
		if filepath.Dir(r.Dir) != store.regionsDir() || !slices.Equal(must(store.List()), []region.Region{r}) ||
			r == store.Region(id+"x") {
			t.Errorf("%q is at %q", id, r.Dir)
		}
	})
}

func TestALockThatWaitedForAReleasedFenceLocksItsSuccessor(t *testing.T) {
	store, r := newRegion(t)
	first := must(Lock(t.Context(), r))
	stale := must(os.Open(r.Path(lockFile)))
	defer stale.Close()
	must(store.Retire(first))
	first.Unlock()
	must(store.Create(ownerOf("a", twoGPUs), region.Policy{}))
	second := must(Lock(t.Context(), r))
	defer second.Unlock()
	if isAt(stale, r.Path(lockFile)) {
		t.Error("the released fence's lock file counts as the new one's")
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := Lock(ctx, r); !strings.Contains(fmt.Sprint(err), "locked") {
		t.Errorf("a second lock gave %v", err)
	}
}

func TestFencesBesidesLeavesOutTheSkippedAndTheUnwanted(t *testing.T) {
	store, skipped := newRegion(t)
	wanted := must(store.Create(ownerOf("b", twoGPUs), region.Policy{}))
	must(store.Create(ownerOf("c", twoGPUs), region.Policy{}))
	isWanted := func(owner *allocation.Owner) bool { return owner.ID != "c" }
	fences := must(store.FencesBesides(map[region.Region]bool{skipped: true}, isWanted))
	if len(fences) != 1 || fences[0].Region != wanted || !slices.Equal(fences[0].Limits(), twoGPUs) {
		t.Errorf("got %+v", fences)
	}
}
