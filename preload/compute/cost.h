// What each kind of launch costs in GPU time, learned by timing some of them. Threads share an
// entry without a lock: a lost update only makes an estimate a little older.
#pragma once

#include "compute/timing.h"

struct cost {
    _Atomic uint64_t key;
    _Atomic uint64_t mean; // what a launch is charged until its own timing, if any, comes in
    _Atomic uint64_t peak; // the highest of late; it decides how often the kind is timed
    _Atomic int64_t until_timed;
    struct timing_history history;
    _Atomic uint16_t timings;
    _Atomic uint16_t untimed;            // launches before the first timing came in
    _Atomic uint16_t launches, timed_at; // these wrap around, and keep an entry to 64 bytes
};

struct costs {
    struct cost entries[1 << 13];
};

// Finds or makes an entry. A full table forgets one.
struct cost *costs_find(struct costs *costs, uint64_t key);

// Counts a launch, and returns whether it should be timed.
bool cost_note_launch(struct cost *cost);

// A launch should also be timed if both of these hold. The first spares reading the clock.
bool cost_is_up_for_check(const struct cost *cost);
bool cost_is_stale(const struct cost *cost, uint64_t now);

// Notes that a launch is being timed, and decides when the next will be.
void cost_schedule(struct cost *cost, uint64_t random, uint64_t now);

// Reports whether a kind has had only its first few timings.
bool cost_is_new(const struct cost *cost);

// Reports whether so many launches have gone out untimed that the next should wait for a timing.
// The fence's `processes` may all be starting, so they divide that number between them.
bool cost_is_overdue(const struct cost *cost, unsigned processes);

// Returns the launch's own GPU time, and learns from it.
uint64_t cost_learn(struct cost *cost, struct timing timing);
