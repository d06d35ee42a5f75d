#include "region/ledger.h"

#include "os/sys.h"
#include <errno.h>
#include <stdatomic.h>
#include <sys/mman.h>

// Returns how far the word rose.
static uint64_t raise_to(word *w, uint64_t value) {
    uint64_t seen = atomic_load(w);
    while (seen < value) {
        if (atomic_compare_exchange_weak(w, &seen, value))
            return value - seen;
    }
    return 0;
}

static struct gpu_ledger *gpu_of(struct ledger_ref at) {
    return &at.ledger->gpus[at.gpu];
}

unsigned ledger_slots_used(const struct ledger *ledger) {
    uint64_t n = atomic_load(&ledger->slots_used);
    return n < REGION_SLOTS ? (unsigned)n : REGION_SLOTS;
}

// A reservation takes effect when it is swapped into `head`. Whoever comes next copies it to its
// account, because its owner may never run again. Returns the head that is now settled.
static uint64_t settle(struct gpu_ledger *gpu) {
    uint64_t head = atomic_load(&gpu->head);
    raise_to(&gpu->accounts[head % REGION_SLOTS].granted, head >> HEAD_SLOT_BITS);
    return head;
}

static uint64_t sum(struct ledger_ref at) {
    const struct account *accounts = gpu_of(at)->accounts;
    uint64_t total = 0;
    for (unsigned i = 0, n = ledger_slots_used(at.ledger); i < n; i++) {
        uint64_t granted = atomic_load(&accounts[i].granted);
        uint64_t released = atomic_load(&accounts[i].released);
        if (granted > released && __builtin_add_overflow(total, granted - released, &total))
            return UINT64_MAX;
    }
    return total;
}

uint64_t ledger_used(struct ledger_ref at) {
    settle(gpu_of(at));
    return sum(at);
}

bool ledger_reserve(struct ledger_ref at, unsigned slot, uint64_t pages, uint64_t limit,
                    uint64_t *used) {
    struct gpu_ledger *gpu = gpu_of(at);
    for (;;) {
        uint64_t head = settle(gpu);
        *used = sum(at);
        if (*used > limit || pages > limit - *used) {
            if (atomic_load(&gpu->head) == head)
                return false;
            continue;
        }
        // While head stands still no `granted` moves, so the swap also validates the sum.
        uint64_t granted = atomic_load(&gpu->accounts[slot].granted) + pages;
        if (atomic_compare_exchange_strong(&gpu->head, &head, granted << HEAD_SLOT_BITS | slot)) {
            raise_to(&gpu->accounts[slot].granted, granted);
            return true;
        }
    }
}

void ledger_release(struct ledger_ref at, unsigned slot, uint64_t pages) {
    atomic_fetch_add(&gpu_of(at)->accounts[slot].released, pages);
}

void ledger_note_peak(struct ledger_ref at, uint64_t used) {
    raise_to(&gpu_of(at)->peak, used);
}

void ledger_note_refusal(struct ledger_ref at, uint64_t pages, enum cause cause) {
    atomic_store(&gpu_of(at)->last_refused, pages);
    atomic_store(&gpu_of(at)->last_cause, cause);
    atomic_fetch_add(cause == CAUSE_CARD_FULL ? &gpu_of(at)->card_full : &gpu_of(at)->refusals, 1);
}

static void write_off(struct gpu_ledger *gpu, unsigned slot, uint64_t granted) {
    atomic_fetch_add(&gpu->reclaimed, raise_to(&gpu->accounts[slot].released, granted));
}

void ledger_reclaim(struct ledger_ref at, const char *path, int own_slot) {
    struct gpu_ledger *gpu = gpu_of(at);
    int probe = -1;
    settle(gpu);
    for (unsigned i = 0, n = ledger_slots_used(at.ledger); i < n; i++) {
        // Read before the probe: whatever a new owner is granted later then stays charged.
        uint64_t granted = atomic_load(&gpu->accounts[i].granted);
        if ((int)i == own_slot || granted <= atomic_load(&gpu->accounts[i].released))
            continue;
        if (probe < 0)
            probe = sys_open(path, O_RDONLY);
        if (probe < 0)
            return;
        if (sys_byte_unlocked(probe, i))
            write_off(gpu, i, granted);
    }
    if (probe >= 0)
        sys_close(probe);
}

static int lock_free_slot(int fd) {
    for (int slot = 0; slot < REGION_SLOTS; slot++) {
        if (sys_lock_byte(fd, F_WRLCK, slot))
            return slot;
        if (errno != EAGAIN && errno != EACCES)
            return -1;
    }
    errno = EUSERS;
    return -1;
}

int ledger_claim(struct ledger *ledger, unsigned gpu_count, const char *path) {
    // Reclaim first, or a dead slot's pages would look alive from the lock until the write-off.
    for (unsigned g = 0; g < gpu_count; g++)
        ledger_reclaim((struct ledger_ref){ledger, g}, path, -1);

    int fd = sys_open(path, O_RDWR);
    if (fd < 0)
        return -1;
    int slot = lock_free_slot(fd);
    // A mapping keeps the lock where a descriptor would be lost to close_range or dup2.
    if (slot >= 0 && mmap(NULL, 1, PROT_NONE, MAP_SHARED, fd, 0) == MAP_FAILED)
        slot = -1;
    int cause = errno;
    sys_close(fd);
    errno = cause;
    if (slot < 0)
        return -1;

    raise_to(&ledger->slots_used, (uint64_t)slot + 1);
    for (unsigned g = 0; g < gpu_count; g++) {
        struct gpu_ledger *gpu = &ledger->gpus[g];
        settle(gpu);
        write_off(gpu, (unsigned)slot, atomic_load(&gpu->accounts[slot].granted));
        gpu->accounts[slot].context = 0;
        gpu->accounts[slot].managed = 0;
    }
    struct slot *mine = &ledger->slots[slot];
    for (int i = 2; i >= 0; i--)
        mine->earlier_pids[i] = atomic_load(i ? &mine->earlier_pids[i - 1] : &mine->pid);
    atomic_store(&mine->pid, (uint64_t)getpid());
    atomic_fetch_add(&ledger->claims, 1);
    return slot;
}
