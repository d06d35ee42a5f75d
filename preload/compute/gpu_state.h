// This process's state for the compute shares on one GPU.
#pragma once

#include "compute/cost.h"
#include "compute/neighbours.h"
#include "compute/picker.h"
#include "compute/waits.h"
#include <stdatomic.h>

// How far the GPU has come with this process's launches, in estimated GPU time.
struct progress {
    uint64_t counted;   // the part of `launched` that is in the figures below
    uint64_t finished;  // the part of that which events have shown to be done
    uint64_t remaining; // the part that is thought not to be done
    uint64_t updated_at;
    // When launches began to be counted again. It is 0 once a later sample has finished, which
    // shows that the work that only passed through has run.
    uint64_t resumed_at;
    uint64_t in_flight; // how long the process has been in flight
    uint64_t published; // what it has added to its fence's time in flight
    uint64_t busy_until;
    uint64_t burst_began;               // `counted` when the process last had nothing queued
    uint64_t recent_work, recent_turns; // of the bursts that have ended, and the slices they began
};

struct gpu_state {
    // Every launch uses these, with no lock.
    _Atomic uint64_t owed, launches; // what the ledger has yet to hear of
    _Atomic uint64_t launching; // the time between those launches, each gap up to PRIORITY_LINGER
    _Atomic uint64_t settle_at;
    atomic_bool has_neighbours;
    struct picker picker;
    struct process_activity *entry; // this process's, in `activity`

    atomic_bool has_paused; // launches have only passed through since the latest look
    unsigned gpu;
    const struct limits *limits;
    struct ledger *ledger;
    struct gpu_ledger *gpu_ledger;
    struct gpu_activity *activity;
    _Atomic uint64_t launched; // the estimated cost of all that the ledger has heard of
    _Atomic uint64_t yield_until, yield_to; // the latest verdict, for threads without the lock
    _Atomic uint64_t allowed_until; // the value of `launched` up to which the cap lets it go on
    struct waits waits;

    // Whoever has the lock may be blocked in the driver until another thread's launch runs, so
    // nobody waits for it. It guards the rest.
    atomic_bool locked;
    struct timer *timers;
    uint64_t timed_so_far;
    struct progress progress;
    struct contention contention;
    struct activity_summary siblings; // the fence's other processes
    uint64_t siblings_counted;
    uint64_t generation, listed_at;
    bool is_listed;
    struct neighbours neighbours;

    struct costs costs;
};

// Reports whether any fence on one of our GPUs has a share. If none has, launches only pass
// through.
bool gpu_state_is_needed(void);

// Returns a number that changes whenever the host changes any fence's terms.
uint64_t gpu_state_generation(void);

struct context_name {
    uintptr_t pointer;
    uint64_t id;
};

// Returns the state of a stream's GPU and names its context, or NULL if either is not there.
struct gpu_state *gpu_state_of(uintptr_t stream, struct context_name *context);

// Returns the state alone, and quickly. It may be the one that this thread last got for the same
// handles.
struct gpu_state *gpu_state_guess(uintptr_t stream);

void gpu_state_after_fork(void);
