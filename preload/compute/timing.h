// Works out how much of a timing is the launch's own GPU time, and how much is other processes'
// turns.
#pragma once

#include "compute/units.h"

// The time between two events around a launch, and what the GPU's other processes did meanwhile.
struct timing {
    uint64_t elapsed;
    uint64_t contention;    // the mean number of other processes in flight, in thousandths
    unsigned processes;     // how many others may have been
    bool has_unknown;       // one of them publishes nothing
    bool was_queued;        // the GPU came to the first event only after the launch was made
    bool may_have_company;  // at the launch, another's work may have outlasted what it published
    uint64_t briefest_turn; // the least that any of the others usually takes of its time slice
};

// What earlier timings have shown about one kind of launch.
struct timing_history {
    _Atomic uint64_t clean, spread;  // the mean and deviation of timings that nobody interrupted
    _Atomic uint16_t early_us;       // how much sooner than expected its launches have begun
    _Atomic uint16_t unexplained_us; // seeming interruptions beyond the others' time in flight
    _Atomic uint16_t doubted; // timings in a row that seemed clean, and were taken as interrupted
    _Atomic uint16_t surplus; // seeming interruptions beyond those expected, in thousandths
};

void timing_forget(struct timing_history *history);

// `is_cold` says that the kind is new, so that cold caches and loading make its launches run long.
uint64_t timing_own_time(struct timing_history *history, struct timing timing, bool is_cold);

static inline uint64_t blend(uint64_t mean, uint64_t value) {
    return (7 * mean + value) / 8;
}
