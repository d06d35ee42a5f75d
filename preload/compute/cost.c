#include "compute/cost.h"

#include "os/minmax.h"
#include <stdatomic.h>

#define GET(field) atomic_load_explicit(&cost->field, memory_order_relaxed)
#define SET(field, value) atomic_store_explicit(&cost->field, value, memory_order_relaxed)

// An empty kernel adds this much to an H200's busy time.
#define MIN_COST (2 * MICROSECOND)
#define LONGEST_SLICE (2 * TIME_SLICE) // that another driver or setting is allowed for
// Timing a launch costs about 5 us, so each kind is timed once in this much of its own GPU time.
#define TIME_EVERY (2 * MILLISECOND)
// The host is slower to launch such a kernel than the GPU to run it, so it is timed less often.
#define TINY (8 * MICROSECOND)
// On an H200 a neighbour's turn added 380 us or more, and one kind of ResNet-50's varied by up to
// 390 us. Queued work is interrupted about once in a time slice, so a kind that seems to be so more
// often has launches of several lengths. Without this, ResNet-50 was charged 8% too little.
#define BRIEF_TURN (500 * MICROSECOND)
#define EXCUSE_EVERY (TIME_SLICE * 3 / 4)

enum {
    PROBES = 4,
    FIRST_TIMINGS = 4, // cold caches and loading make these run long, so the least counts
    MAX_UNTIMED = 4,
    MAX_DOUBTED = 3,
    NEGLIGIBLE_CONTENTION = 30,
    CLEAR_CONTENTION = 500, // less can come of waiting for the first time slice
};

struct cost *costs_find(struct costs *costs, uint64_t key) {
    const uint64_t count = sizeof costs->entries / sizeof costs->entries[0];
    struct cost *cost = 0;
    key |= 1; // 0 marks a free entry
    for (uint64_t i = 0; i < PROBES; i++) {
        cost = &costs->entries[((key >> 32) + i) % count];
        if (GET(key) == key)
            return cost;
        if (GET(key) == 0)
            break;
    }
    SET(key, key);
    SET(mean, MIN_COST);
    SET(peak, MIN_COST);
    SET(until_timed, 0);
    SET(clean, 0);
    SET(unexcused, EXCUSE_EVERY);
    SET(untimed, 0);
    SET(shortest, 0);
    SET(timings, 0);
    return cost;
}

bool cost_note_launch(struct cost *cost) {
    int64_t left = GET(until_timed) - (int64_t)GET(peak);
    SET(until_timed, left);
    if (GET(timings) == 0 && GET(untimed) <= MAX_UNTIMED)
        SET(untimed, (uint16_t)(GET(untimed) + 1));
    return left < 0;
}

// The interval varies, or it could keep step with a loop and always time the same launch of it.
void cost_schedule(struct cost *cost, uint64_t random) {
    uint64_t timings = GET(timings);
    uint64_t longest = GET(peak) < TINY ? 4 * TIME_EVERY : TIME_EVERY;
    uint64_t interval =
        timings < FIRST_TIMINGS ? 1 : min(MIN_COST << min(2 * timings, 20), longest);
    SET(until_timed, (int64_t)(interval / 2 + random % interval));
}

bool cost_is_new(const struct cost *cost) {
    return GET(timings) > 0 && GET(timings) <= FIRST_TIMINGS;
}

bool cost_is_overdue(const struct cost *cost, unsigned processes) {
    return GET(timings) == 0 && GET(untimed) > max(MAX_UNTIMED / processes, 1);
}

static uint64_t blend(uint64_t mean, uint64_t value) {
    return (7 * mean + value) / 8;
}

static void learn_clean(struct cost *cost, uint64_t elapsed) {
    uint64_t clean = GET(clean);
    SET(doubted, 0);
    if (clean == 0 || GET(timings) < FIRST_TIMINGS) {
        SET(clean, clean ? min(clean, elapsed) : elapsed);
        SET(spread, 0);
        return;
    }
    SET(spread, blend(GET(spread), max(clean, elapsed) - min(clean, elapsed)));
    SET(clean, blend(clean, elapsed));
}

// Reports whether a timing is that of a steady kind's usual work, plus other processes' turns. One
// such process is always allowed for, because it takes the readings a while to show an unknown one.
static bool is_interrupted_as_usual(const struct cost *cost, struct timing timing) {
    uint64_t clean = GET(clean);
    uint64_t spread = GET(spread);
    // A wide spread may be that of a kind whose longer runs are never clean.
    bool is_steady = spread <= clean / 8 || clean + 4 * spread < TIME_SLICE * 3 / 4;
    if (clean == 0 || !is_steady)
        return false;
    // A long kind's clean timings may be from the time before an unknown process was noticed.
    if (clean > TIME_SLICE && (timing.has_unknown || timing.contention < NEGLIGIBLE_CONTENTION))
        return false;
    uint64_t longest_wait = max(timing.processes, 1) * (LONGEST_SLICE + SWITCH) + SWITCH;
    return timing.elapsed > clean + 4 * spread + SWITCH &&
           timing.elapsed < clean + (clean / TIME_SLICE + 1) * longest_wait;
}

// A timing that seems clean is put down to a short interruption only so often, and not many times
// in a row. Otherwise the work itself varies, or has changed.
static bool take_excuse(struct cost *cost, struct timing timing) {
    bool is_brief = timing.was_queued && timing.elapsed < GET(clean) + BRIEF_TURN;
    uint64_t price = is_brief ? EXCUSE_EVERY : 0;
    if (GET(doubted) >= MAX_DOUBTED || GET(unexcused) < price)
        return false;
    SET(doubted, (uint16_t)(GET(doubted) + 1));
    SET(unexcused, GET(unexcused) - price);
    return true;
}

// Returns how long it takes the other processes that are in flight to have one turn each.
static uint64_t turns_of_others(struct timing timing) {
    uint64_t switches = timing.contention + min(timing.contention, WHOLE);
    return (timing.contention * TIME_SLICE + switches * SWITCH) / WHOLE;
}

// The driver takes processes in turn. After each of our slices, each other process that is in
// flight has one, so the elapsed time says how many such rounds it holds.
static uint64_t without_others(struct timing timing) {
    uint64_t others = turns_of_others(timing);
    uint64_t round = TIME_SLICE + others;
    uint64_t rounds = max((timing.elapsed + round / 2) / round, 1);
    // Where in a round the launch began and ended accounts for less than a slice.
    uint64_t equal_part = timing.elapsed * (TIME_SLICE / MICROSECOND) / (round / MICROSECOND);
    uint64_t leeway = TIME_SLICE * others / round;
    uint64_t own = subtract_or_zero(timing.elapsed, rounds * others);
    uint64_t least = max(subtract_or_zero(equal_part, leeway), equal_part / 2);
    return min(max(own, least), equal_part + leeway);
}

static uint64_t own_time(struct cost *cost, struct timing timing) {
    bool is_alone = timing.contention < NEGLIGIBLE_CONTENTION;
    bool holds_no_slice = timing.elapsed <= TIME_SLICE;
    // In an idle stream the GPU often turns to another process between an event and the launch.
    bool seems_clean = is_alone || (holds_no_slice && timing.was_queued);
    if (is_interrupted_as_usual(cost, timing) && (!seems_clean || take_excuse(cost, timing)))
        return GET(clean);
    if (is_alone || holds_no_slice) {
        learn_clean(cost, timing.elapsed);
        return timing.elapsed;
    }
    // The others had work, yet this took no longer than a clean timing. So that one was not clean:
    // a process that is waiting for its work cannot say that it takes longer than expected.
    if (timing.contention >= CLEAR_CONTENTION && timing.elapsed < GET(clean) + GET(clean) / 8)
        SET(clean, 0);
    uint64_t clean = GET(clean);
    bool is_trusted = !timing.has_unknown || clean < 2 * TIME_SLICE;
    bool is_as_usual =
        is_trusted && timing.elapsed > clean - clean / 8 && timing.elapsed < clean + clean / 8;
    return is_as_usual ? timing.elapsed : without_others(timing);
}

// The launch after a blocking copy always finds its stream idle, and so first waits for the others'
// turns: on an H200, one of 16 us took 2 ms. That wait is taken out, down to the kind's shortest
// timing that cannot have held one.
static uint64_t without_first_wait(struct cost *cost, struct timing timing, uint64_t own) {
    uint64_t shortest = GET(shortest);
    if (timing.was_queued || timing.contention < NEGLIGIBLE_CONTENTION) {
        SET(shortest, shortest ? min(shortest, own) : own);
        return own;
    }
    bool has_waited = timing.contention >= CLEAR_CONTENTION && own >= 2 * SWITCH;
    if (!has_waited || own > TIME_SLICE || GET(timings) < FIRST_TIMINGS)
        return own;
    return min(own, max(subtract_or_zero(timing.elapsed, turns_of_others(timing)), shortest));
}

uint64_t cost_learn(struct cost *cost, struct timing timing) {
    timing.elapsed = max(timing.elapsed, MIN_COST);
    uint64_t own = max(without_first_wait(cost, timing, own_time(cost, timing)), MIN_COST);
    uint32_t timings = GET(timings);
    SET(unexcused, min(GET(unexcused) + own, MAX_DOUBTED * EXCUSE_EVERY));
    if (timings < FIRST_TIMINGS) {
        SET(mean, timings ? min(GET(mean), own) : own);
        SET(peak, GET(mean));
    } else {
        SET(mean, blend(GET(mean), own));
        SET(peak, max(own, GET(peak) - GET(peak) / 32));
    }
    SET(timings, timings + (timings < UINT32_MAX));
    return own;
}
