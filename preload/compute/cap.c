#include "compute/cap.h"

#include "os/minmax.h"
#include <stdatomic.h>

// A fence may save up its share for this long, so a bursty load under its share never waits.
#define BURST_TIME (500 * MILLISECOND)
// With nothing saved, even a load that is far within its new share would rest at its next launch.
#define KEPT_SAVINGS (20 * MILLISECOND)
#define MAX_DEBT (3600 * SECOND)

// Returns the part of the GPU that the fence may use now. WHOLE means that it never waits.
static uint64_t current_rate(const struct sharing *sharing, struct terms terms) {
    if (terms.share == 0 || terms.audit)
        return WHOLE;
    return min(terms.share + (terms.lend ? min(sharing->loan, WHOLE) : 0), WHOLE);
}

// Debt is stored as a time, so whoever first sees a new rate converts it. A lower rate ends the
// savings, all but a little, so that it shows at once. So does the first rate of a new fence.
static uint64_t follow_rate(struct gpu_ledger *ledger, struct terms terms, uint64_t now) {
    uint64_t rate = current_rate(&ledger->sharing, terms);
    if (ledger->sharing.rate == rate)
        return rate;
    uint64_t before = min(atomic_exchange(&ledger->sharing.rate, rate), WHOLE);
    uint64_t debt = min(subtract_or_zero(ledger->pace.paid_until, now), MAX_DEBT);
    if (debt > 0)
        ledger->pace.paid_until = rate == WHOLE ? now : now + debt * before / rate;
    else if (before > rate || before == 0)
        cap_forgo_savings(ledger, subtract_or_zero(now, KEPT_SAVINGS));
    return rate;
}

void cap_pay(struct gpu_ledger *ledger, struct terms terms, int64_t gpu_time, uint64_t launched_at,
             uint64_t now) {
    word *paid_until = &ledger->pace.paid_until;
    uint64_t rate = follow_rate(ledger, terms, now);
    if (rate == WHOLE)
        return;
    int64_t earned_in = gpu_time * (int64_t)WHOLE / (int64_t)rate;
    uint64_t earliest = subtract_or_zero(launched_at, BURST_TIME);
    uint64_t seen = *paid_until;
    int64_t next = 0;
    do {
        next = (int64_t)min(max(seen, earliest), now + MAX_DEBT) + earned_in;
    } while (!atomic_compare_exchange_weak(paid_until, &seen, next < 0 ? 0 : (uint64_t)next));
}

uint64_t cap_paid_until(struct gpu_ledger *ledger, struct terms terms, uint64_t now) {
    if (follow_rate(ledger, terms, now) == WHOLE)
        return now;
    return min(ledger->pace.paid_until, now + MAX_DEBT);
}

void cap_forgo_savings(struct gpu_ledger *ledger, uint64_t until) {
    word *paid_until = &ledger->pace.paid_until;
    uint64_t seen = *paid_until;
    while (seen < until && !atomic_compare_exchange_weak(paid_until, &seen, until)) {
    }
}

void cap_note_uncapped(struct gpu_ledger *ledger) {
    ledger->sharing.rate = WHOLE;
}

void cap_count(struct gpu_ledger *ledger, int64_t gpu_time) {
    uint64_t owed_back = min(atomic_exchange(&ledger->sharing.refund, 0), MAX_DEBT);
    int64_t net = gpu_time - (int64_t)owed_back;
    if (net > 0)
        ledger->pace.gpu_time += (uint64_t)net;
    else
        ledger->sharing.refund += (uint64_t)-net;
}
