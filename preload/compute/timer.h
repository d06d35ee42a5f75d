// Times single launches with pairs of CUDA events, and never waits for one. A timer belongs to one
// context, and is touched only by a thread that is launching there, so the context is alive. The
// caller holds a lock.
#pragma once

#include "compute/units.h"

struct sample {
    uintptr_t start, stop; // events
    uint64_t key;
    uint64_t estimate; // what the launch was charged
    uint64_t launched_at;
    uint64_t due_by;          // after this it may be waiting for work that is yet to be launched
    uint64_t launched_so_far; // the estimated cost of all launches up to this one
    uint64_t others_in_flight;
    uint64_t overhead;  // the part of the events' distance that is not the launch's
    uint64_t host_time; // if the GPU was idle, it may have spent this long waiting for the launch
    unsigned processes;
    bool is_first;
    bool may_have_company;
    bool was_queued; // the GPU came to the first event only after the launch was made
};

struct timer {
    struct timer *next;
    uintptr_t context;
    uint64_t context_id;
    uintptr_t barrier;    // an event that is recorded only to wait out a checkpoint
    uint64_t recorded_at; // when the driver last accepted an event
    unsigned running;
    struct sample samples[48]; // the running ones first, oldest first
};

// Finds a context's timer in a list, or adds one. The events of an earlier context at that address
// died with it, and are forgotten.
struct timer *timer_of(struct timer **list, uintptr_t context, uint64_t context_id);

// Half the samples are kept for urgent launches, and for one now and then all along a deep queue.
bool timer_has_room(const struct timer *timer, bool urgent, uint64_t launched);

// Returns the oldest running sample of a kind or, if there is none, of any. There must be one.
const struct sample *timer_oldest(const struct timer *timer, uint64_t key);

// Returns the oldest running sample that is not overdue, or NULL.
const struct sample *timer_next_due(const struct timer *timer, uint64_t now);

// Makes a launch between two events. `*sample` is NULL if the driver would not make or record them,
// and otherwise has all but its events and times left to fill in.
struct cuda_call;
int timer_launch(struct timer *timer, const struct cuda_call *call, uintptr_t stream,
                 struct sample **sample);

// Takes the finished samples off the timer, and passes each to `finished` with its elapsed time.
// `stream` is the one that the caller is about to launch into.
typedef void sample_handler(void *data, const struct sample *sample, uint64_t elapsed);
void timer_collect(struct timer *timer, uintptr_t stream, sample_handler *finished, void *data);
