#include "pace.h"

#include <stdatomic.h>

// A container may save up its share for this long, so a bursty load under its share never waits.
#define SAVING (500 * MILLISECOND)
// The shortest wait. Few long gaps let a neighbour time its kernels undisturbed.
#define REST (20 * MILLISECOND)
// The driver makes a reading every 200 ms. Fetching them takes 2 ms, which a waiting thread has.
#define POLL_OFTEN (200 * MILLISECOND)
#define POLL_SELDOM SECOND
// A neighbour is named in only some readings, so it takes this many to believe that there is none.
#define LOOK_BACK (3 * SECOND)
#define MEMORY (2 * SECOND)      // of the correction
#define PRIOR (20 * MILLISECOND) // keeps the correction near 1 while there is little to go by
#define WARINESS (1500 * MILLISECOND)

enum {
    UNIT_SCALE = 1024,
    MOST_CORRECTION = 8,
    FULLY_BUSY = 10000,
    NOTICEABLY_BUSY = 50,
    LEND_UP_TO = 900, // beside a neighbour, in thousandths of the card
    NEVER_IDLE = 950,
    LEAVES_GAPS = 800,
};

static uint64_t min(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static uint64_t less(uint64_t a, uint64_t b) {
    return a - min(a, b);
}

static uint64_t rate(const struct pace *pace, struct terms terms) {
    return min(terms.share + (terms.lend ? min(pace->loan, WHOLE_GPU) : 0), WHOLE_GPU);
}

bool pace_is_free(const struct pace *pace, struct terms terms) {
    return rate(pace, terms) == WHOLE_GPU;
}

bool pace_is_borrowing(const struct pace *pace, struct terms terms) {
    return rate(pace, terms) > terms.share;
}

uint64_t pace_turn(const struct pace *pace, struct terms terms, uint64_t now) {
    uint64_t paid_until = pace->paid_until;
    if (paid_until <= now || pace_is_free(pace, terms))
        return now;
    return paid_until > now + REST ? paid_until : now + REST;
}

// On a full card everyone pays for the switching that they are part of, or the largest share would
// pay for all of it. A share over a half runs partly alone.
static uint64_t surcharge(const struct pace *pace, struct terms terms) {
    if (pace->company != CONTENDED)
        return 0;
    return SWITCH_LOSS * min(terms.share, WHOLE_GPU - terms.share) / terms.share;
}

void pace_charge(struct pace *pace, struct terms terms, uint64_t timed, uint64_t now) {
    uint64_t scale = pace->scale;
    uint64_t cost = scale ? timed * scale / UNIT_SCALE : timed;
    pace->gpu_time += cost;
    if (pace_is_free(pace, terms)) {
        pace->paid_until = now;
        return;
    }
    uint64_t earned_in = cost * (WHOLE_GPU + surcharge(pace, terms)) / rate(pace, terms);
    uint64_t earliest = less(now, SAVING);
    uint64_t seen = pace->paid_until;
    while (!atomic_compare_exchange_weak(&pace->paid_until, &seen,
                                         (seen > earliest ? seen : earliest) + earned_in)) {
    }
}

void pace_note_finished(struct pace *pace, uint64_t timed) {
    pace->timed += timed;
}

// If the card is never idle although we leave gaps, a neighbour is always there, and has every
// other slice. A large share would leave no gaps, and so proves less.
uint64_t pace_stretch(const struct pace *pace, struct terms terms) {
    uint64_t company = pace->company;
    if (company != CONTENDED || rate(pace, terms) >= LEAVES_GAPS)
        return company == ALONE ? 0 : WHOLE_GPU;
    return min((uint64_t)WHOLE_GPU * LEAVES_GAPS / rate(pace, terms), (uint64_t)2 * WHOLE_GPU);
}

bool pace_claim_poll(struct pace *pace, uint64_t now, bool waiting) {
    uint64_t last = pace->polled_at;
    return (last == 0 || less(now, last) >= (waiting || pace->loan ? POLL_OFTEN : POLL_SELDOM)) &&
           atomic_compare_exchange_strong(&pace->polled_at, &last, now);
}

// Sets `company`, and returns whether another container is among those who ran of late.
static bool note_company(struct pace *pace, const struct reading *readings, unsigned count,
                         uint64_t now) {
    const struct reading *previous = 0;
    bool foreign = now < pace->wary_until;
    bool several = false;
    for (const struct reading *r = readings; r < readings + count; r++) {
        if (r->busy < NOTICEABLY_BUSY || r->time + LOOK_BACK < readings[count - 1].time)
            continue;
        foreign |= !r->ours;
        several |= previous && previous->pid != r->pid;
        previous = r;
    }
    if (foreign && readings[count - 1].busy >= NEVER_IDLE * (FULLY_BUSY / WHOLE_GPU))
        pace->company = CONTENDED;
    else
        pace->company = foreign || several ? CROWDED : ALONE;
    return foreign;
}

// Alone, the card's busy time is ours, and corrects what timing single launches misses: overlap
// between streams, and the microseconds around a tiny kernel. In company it is only an upper bound.
static void correct(struct pace *pace, const struct reading *readings, unsigned count,
                    bool foreign) {
    uint64_t newest = readings[count - 1].time;
    uint64_t last = atomic_exchange(&pace->last_sample, newest);
    uint64_t timed = pace->timed;
    timed -= atomic_exchange(&pace->timed_at_poll, timed);
    if (last < readings[0].time) // some are lost, or this is the first look
        return;
    uint64_t busy = 0;
    for (unsigned i = 1; i < count; i++) {
        if (readings[i].time > last)
            busy += min(readings[i].time - readings[i - 1].time, SECOND) * readings[i].busy /
                    FULLY_BUSY;
    }
    uint64_t kept = UNIT_SCALE * MEMORY / (MEMORY + less(newest, last));
    timed += pace->recent_timed * kept / UNIT_SCALE;
    busy += pace->recent_busy * kept / UNIT_SCALE;
    pace->recent_timed = timed;
    pace->recent_busy = busy = min(busy, foreign ? timed : timed * MOST_CORRECTION);
    uint64_t scale = UNIT_SCALE * (busy + PRIOR) / (timed + PRIOR);
    pace->scale = scale > UNIT_SCALE / MOST_CORRECTION ? scale : UNIT_SCALE / MOST_CORRECTION;
}

// Beside a neighbour each borrower takes half of what is idle, and gives all back on contention.
static uint64_t next_loan(uint64_t loan, uint64_t busy, bool foreign) {
    if (!foreign)
        return WHOLE_GPU;
    if (busy >= NEVER_IDLE)
        return 0;
    return min(loan + less(LEND_UP_TO, busy) / 2, WHOLE_GPU);
}

void pace_end_poll(struct pace *pace, struct terms terms, const struct reading *readings,
                   unsigned count, uint64_t now) {
    if (count == 0) {
        pace->blind |= BLIND_UNSAMPLED;
        pace->company = CROWDED;
        pace->loan = pace->scale = 0;
        return;
    }
    pace->blind &= ~(uint64_t)BLIND_UNSAMPLED;
    bool foreign = note_company(pace, readings, count, now);
    if (readings[count - 1].time == pace->last_sample)
        return;
    correct(pace, readings, count, foreign);
    uint64_t busy = readings[count - 1].busy * WHOLE_GPU / FULLY_BUSY;
    pace->loan = terms.lend ? next_loan(pace->loan, busy, foreign) : 0;
}

// The readings can miss a neighbour for a second or more; the kernels that it interrupts do not.
void pace_note_interruption(struct pace *pace, uint64_t now) {
    if (pace->company != ALONE)
        return;
    pace->company = pace->loan ? CONTENDED : CROWDED;
    pace->wary_until = now + WARINESS;
    pace->loan = 0;
}
