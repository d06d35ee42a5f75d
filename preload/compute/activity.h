// Reads and writes what a fence publishes about its work on one GPU. A neighbour's words can hold
// anything, so every figure that is read from them has a bound.
#pragma once

#include "compute/units.h"
#include "region/region.h"

// Usage is GPU time that fades with this time constant, so a fence that keeps the whole GPU busy
// has a usage of USAGE_WINDOW. It spans many time slices, and is about how long a borrower rests.
#define USAGE_WINDOW (250 * MILLISECOND)

// A process that is killed or stopped in mid-work holds up its neighbours for this long at most.
#define MAX_SILENCE (90 * MILLISECOND)

// A process that has launched this recently is taken to be about to launch again. It covers the
// host's work between two launches of an eager PyTorch model.
#define LINGER (500 * MICROSECOND)
// A service with priority is taken to be in the middle of a request for this long after a launch.
// On an H100, 0.5 and 1 ms gave eager decoding 1.14 and 1.08 times its p50 alone.
#define PRIORITY_LINGER MILLISECOND

void activity_add_usage(struct gpu_activity *activity, int64_t gpu_time, uint64_t now);

struct activity_summary {
    uint64_t usage, charged;
    uint64_t capped_at;
    uint64_t turn_until;
    uint64_t seen_at;    // its last sign of life
    uint64_t work_until; // when its work should end, but soon after its last sign of life at most
    // A process that waits for its work cannot say that it takes longer than expected. This allows
    // for twice as long.
    uint64_t surely_done;
    uint64_t backlog;   // how long its processes expect to stay in flight, added up
    uint64_t in_flight; // how long its processes have been in flight so far, added up
    uint64_t turn;      // thousandths of a time slice that its processes use
    unsigned busy;      // processes that have work now
    unsigned recent;    // processes that had work in the last second
};

// `except` is the index of a process to leave out of all but `usage` and `in_flight`, or -1.
struct activity_summary activity_summarize(const struct gpu_activity *activity, int except,
                                           uint64_t now);

// What the other processes on the GPU are doing, those of our own fence included.
struct contention {
    // Two readings give the mean number of processes in flight between them. Each
    // counts for the part of a time slice that it uses.
    uint64_t in_flight;
    uint64_t backlog;
    uint64_t surely_done; // the latest of theirs
    uint64_t unused_turn; // the most that a recent one leaves of its time slice, in thousandths
    unsigned busy, recent;
};

// Returns the mean number of others in flight, in thousandths, since a reading that is `span` old.
uint64_t contention_since(const struct contention *contention, uint64_t in_flight, uint64_t span);

// Adds a fence's processes. `*counted` is how much of their time in flight has been added before,
// and `elapsed` the time since.
void activity_add_contention(struct contention *contention, const struct activity_summary *activity,
                             uint64_t *counted, uint64_t elapsed);
