#include "compute/cost.h"

#include "os/minmax.h"
#include <stdatomic.h>

#define GET(field) atomic_load_explicit(&cost->field, memory_order_relaxed)
#define SET(field, value) atomic_store_explicit(&cost->field, value, memory_order_relaxed)

// An empty kernel adds this much to an H200's busy time.
#define MIN_COST (2 * MICROSECOND)
// Timing a launch costs about 5 us, so each kind is timed once in this much of its own GPU time.
#define TIME_EVERY (2 * MILLISECOND)
// The host is slower to launch such a kernel than the GPU to run it, so it is timed less often.
#define TINY (8 * MICROSECOND)
// On an H200 an empty kernel's launch cost 1.011 times the bare driver's with this, and 1.015 times
// with 8 ms.
#define TIME_TINY_EVERY (32 * MILLISECOND)
// A cheap kind that has turned dear takes far longer to use up its interval than its estimate says,
// so the clock limits the interval too. That costs a load with 200 kinds 0.4% of the host's time.
#define STALE_AFTER (500 * MILLISECOND)
#define TICK ((uint64_t)1 << 24) // the unit of `timed_at`

enum {
    PROBES = 4,
    FIRST_TIMINGS = 4, // cold caches and loading make these run long, so the least counts
    MAX_UNTIMED = 4,
    // Only one launch in this many is timed for being stale, or a service with few requests would
    // have all of its launches timed.
    CHECK_EVERY = 128,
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
    SET(untimed, 0);
    SET(launches, (uint16_t)(key >> 1)); // The kinds of one loop are checked in different steps.
    timing_forget(&cost->history);
    SET(timings, 0);
    return cost;
}

bool cost_note_launch(struct cost *cost) {
    int64_t left = GET(until_timed) - (int64_t)GET(peak);
    SET(until_timed, left);
    SET(launches, (uint16_t)(GET(launches) + 1));
    if (GET(timings) == 0 && GET(untimed) <= MAX_UNTIMED)
        SET(untimed, (uint16_t)(GET(untimed) + 1));
    return left < 0;
}

bool cost_is_up_for_check(const struct cost *cost) {
    return GET(launches) % CHECK_EVERY == 0;
}

bool cost_is_stale(const struct cost *cost, uint64_t now) {
    return (uint16_t)(now / TICK - GET(timed_at)) > STALE_AFTER / TICK;
}

// The interval varies, or it could keep step with a loop and always time the same launch of it.
void cost_schedule(struct cost *cost, uint64_t random, uint64_t now) {
    uint64_t timings = GET(timings);
    uint64_t longest = GET(mean) < TINY ? TIME_TINY_EVERY : TIME_EVERY;
    uint64_t interval =
        timings < FIRST_TIMINGS ? 1 : min(MIN_COST << min(2 * timings, 20), longest);
    SET(until_timed, (int64_t)(interval / 2 + random % interval));
    SET(timed_at, (uint16_t)(now / TICK));
}

bool cost_is_new(const struct cost *cost) {
    return GET(timings) > 0 && GET(timings) <= FIRST_TIMINGS;
}

bool cost_is_overdue(const struct cost *cost, unsigned processes) {
    return GET(timings) == 0 && GET(untimed) > max(MAX_UNTIMED / processes, 1);
}

uint64_t cost_learn(struct cost *cost, struct timing timing) {
    timing.elapsed = max(timing.elapsed, MIN_COST);
    uint16_t timings = GET(timings);
    uint64_t own = max(timing_own_time(&cost->history, timing, timings < FIRST_TIMINGS), MIN_COST);
    if (timings < FIRST_TIMINGS) {
        SET(mean, timings ? min(GET(mean), own) : own);
        SET(peak, GET(mean));
    } else {
        SET(mean, blend(GET(mean), own));
        SET(peak, max(own, GET(peak) - GET(peak) / 32));
    }
    SET(timings, (uint16_t)(timings + (timings < UINT16_MAX)));
    return own;
}
