// A lane is one GPU as this process's launches see it.
#pragma once

#include "pace.h"
#include "prices.h"
#include <stdatomic.h>

struct lane {
    int gpu;
    const struct limits *limits;
    struct ledger *ledger;
    struct pace *pace;
    _Atomic uint64_t owed;     // for launches that the ledger has yet to hear of
    _Atomic uint64_t launched; // the price of all that it has
    uint64_t finished;         // the part of that which is known to be done; under the lock
    _Atomic uint64_t timed_at;
    atomic_bool timing; // the stopwatches' lock, for which nobody waits
    struct stopwatch *stopwatches;
    struct prices prices;
};

// Whether the container had a compute share when this process first asked.
bool lanes_wanted(void);

// Returns the lane of a stream and its context, or NULL if either is not there.
struct lane *lane_of(uintptr_t stream, uintptr_t *context);

// The lane alone, and quickly: it may be the one that this thread last got for the same handles.
struct lane *lane_guess(uintptr_t stream);

struct terms lane_terms(const struct lane *lane);

// Reads the card's utilisation, if that is due.
void lane_poll(struct lane *lane, uint64_t now, bool waiting);

void lanes_after_fork(void);

enum {
    LEGACY_STREAM = 1,
    PER_THREAD_STREAM = 2,
};
