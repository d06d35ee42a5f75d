package region

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func lockByte(file *os.File, at int64) {
	must(0, unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: at, Len: 1}))
}

func fullRegion(tb testing.TB) Region {
	tb.Helper()
	r := must(must(NewStore(tb.TempDir())).Create(Owner{ID: "a"}, twoGPUs, Policy{}))
	poke(r, 16, maxSlots)
	for slot := range int64(maxSlots) {
		file := must(os.OpenFile(r.Path(LedgerFile), os.O_RDWR, 0))
		tb.Cleanup(func() { file.Close() })
		lockByte(file, slot)
	}
	return r
}

func TestALedgerWithEverySlotAliveIsRead(t *testing.T) {
	if usage, err := fullRegion(t).Usage(); usage.Processes != maxSlots || err != nil {
		t.Errorf("got %d processes, %v", usage.Processes, err)
	}
}

func TestALedgerWithAPileOfLocksIsGivenUp(t *testing.T) {
	_, r := newRegion(t)
	poke(r, 16, maxSlots)
	file := must(os.OpenFile(r.Path(LedgerFile), os.O_RDWR, 0))
	defer file.Close()
	for left := int64(40000); left > 0; left-- {
		lockByte(file, maxSlots+2*left) // apart, or the kernel would merge them
		if left%4000 != 1 {
			continue
		}
		if _, err := r.Usage(); errors.Is(err, errTooManyLocks) {
			return
		}
	}
	t.Error("it was read to the end")
}

func BenchmarkFullLedger(b *testing.B) {
	r := fullRegion(b)
	for b.Loop() {
		must(r.Usage())
	}
}
