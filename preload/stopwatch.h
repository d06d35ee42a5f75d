// Times single launches with pairs of CUDA events, and never waits for one. A stopwatch belongs to
// one context, and is touched only by a thread that is launching there, so the context is alive.
// The caller holds a lock, and has relaxed its thread's stream capture mode.
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct lap {
    uintptr_t start, stop; // events
    uint64_t key;
    uint64_t launched_at;
    uint64_t launched_so_far; // the price of all launches up to this one
    uint64_t overhead;        // the part of the events' distance that is not the launch's
    bool host_was_slow;       // the GPU may have spent that distance waiting for the launch
};

struct stopwatch {
    struct stopwatch *next;
    uintptr_t context;
    uint64_t context_id;
    unsigned running;
    struct lap laps[32]; // the running ones first, oldest first
};

// Finds a context's stopwatch in a list, or adds one. The events of an earlier context at that
// address died with it, and are forgotten.
struct stopwatch *stopwatch_of(struct stopwatch **list, uintptr_t context);

// Half the laps are kept for urgent launches, and for one now and then all along a deep queue.
bool stopwatch_has_room(const struct stopwatch *watch, bool urgent, uint64_t launched);

// The oldest running lap of a kind or, if there is none, of any. There must be one.
const struct lap *stopwatch_oldest(const struct stopwatch *watch, uint64_t key);

// These two go around the launch. Start returns NULL if the driver will not make or record events.
struct lap *stopwatch_start(struct stopwatch *watch, uintptr_t stream);
void stopwatch_stop(struct stopwatch *watch, uintptr_t stream, uint64_t host_time);

// Takes a finished lap off the stopwatch. Returns false if there is none.
bool stopwatch_read(struct stopwatch *watch, uint64_t now, struct lap *lap, uint64_t *timing);
