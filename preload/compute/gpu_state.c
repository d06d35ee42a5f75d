#include "compute/gpu_state.h"

#include "compute/calibration.h"
#include "compute/cap.h"
#include "memory/contexts.h"
#include "nvidia/cuda.h"
#include "os/lock.h"
#include "os/minmax.h"
#include "region/attach.h"
#include <stdlib.h>

static struct gpu_state *states[REGION_GPUS];

static _Thread_local struct {
    uintptr_t current, stream;
    struct context_name context;
    bool is_only_gpu;
    struct gpu_state *state;
} last __attribute__((tls_model("initial-exec")));

// The answer of gpu_state_is_needed, and the generation for which it holds.
static struct {
    _Atomic(const word *) generation; // set last
    _Atomic(const word *) own_share;
    _Atomic uint64_t answered_for;
    atomic_bool is_needed;
} cache;

// Our own share counts too, for a region whose neighbours' directory is missing or was removed.
uint64_t gpu_state_generation(void) {
    const word *generation = cache.generation;
    return generation ? *generation + *cache.own_share : 0;
}

// An answer that rests on a failure to read a file is not kept.
__attribute__((noinline)) static bool look_for_shares(void) {
    LOCKED;
    const struct limits *limits = region_limits();
    if (!limits)
        return false;
    const word *generation = region_generation();
    cache.own_share = &limits->gpus[0].compute;
    uint64_t seen = generation ? *generation + *cache.own_share : 0;
    bool is_needed = false;
    bool is_sure = generation != NULL;
    uint64_t gpu_count = min(limits->header.gpu_count, REGION_GPUS);
    for (unsigned gpu = 0; gpu < gpu_count; gpu++) {
        if (terms_of(limits, gpu).share != 0) {
            is_needed = true;
        } else {
            cap_note_uncapped(&region_ledger()->gpus[gpu]);
            is_sure &= neighbours_find_share(limits, gpu, &is_needed);
        }
    }
    for (unsigned gpu = 0; gpu < gpu_count && !is_needed; gpu++) {
        calibration_interrupt(&region_ledger()->gpus[gpu].calibration);
        if (states[gpu])
            states[gpu]->has_paused = true;
    }
    if (is_sure) {
        cache.is_needed = is_needed;
        cache.answered_for = seen;
        cache.generation = generation;
    }
    return is_needed;
}

bool gpu_state_is_needed(void) {
    bool is_current = cache.generation && gpu_state_generation() == cache.answered_for;
    return is_current ? cache.is_needed : look_for_shares();
}

static struct gpu_state *make_state(unsigned gpu) {
    struct gpu_activity *activity = region_activity(gpu);
    struct gpu_state *state = activity ? calloc(1, sizeof *state) : NULL;
    if (!state)
        return NULL;
    state->gpu = gpu;
    state->limits = region_limits();
    state->ledger = region_ledger();
    state->gpu_ledger = &state->ledger->gpus[gpu];
    state->activity = activity;
    state->entry = &activity->processes[region_slot() % ACTIVITY_PROCESSES];
    return state;
}

static struct gpu_state *state_of_context(uintptr_t context) {
    uint8_t uuid[UUID_SIZE];
    int device = 0;
    if (!context || DRIVER(cuCtxPushCurrent_v2, context, 0, 0) != CUDA_SUCCESS)
        return NULL;
    int status = DRIVER(cuCtxGetDevice, &device, 0, 0);
    DRIVER(cuCtxPopCurrent_v2, &context, 0, 0);
    if (status != CUDA_SUCCESS || DRIVER(cuDeviceGetUuid, uuid, device, 0) != CUDA_SUCCESS)
        return NULL;

    LOCKED;
    int gpu = region_find_gpu(uuid);
    if (gpu == GPU_NOT_LISTED)
        return NULL;
    if (!states[gpu])
        states[gpu] = make_state((unsigned)gpu);
    return states[gpu];
}

__attribute__((noinline)) struct gpu_state *gpu_state_of(uintptr_t stream,
                                                         struct context_name *context) {
    uintptr_t current = 0;
    if (DRIVER(cuCtxGetCurrent, &current, 0, 0) != CUDA_SUCCESS)
        return NULL;
    context->pointer = current;
    if (stream > PER_THREAD_STREAM &&
        DRIVER(cuStreamGetCtx, stream, &context->pointer, 0) != CUDA_SUCCESS)
        return NULL;
    context->id = contexts_identify(context->pointer);
    if (!last.state || last.context.id != context->id || last.context.pointer != context->pointer ||
        context->id == UNKNOWN_CONTEXT)
        last.state = state_of_context(context->pointer);
    last.current = current;
    last.stream = stream;
    last.context = *context;
    last.is_only_gpu = last.state && last.state->limits->header.gpu_count == 1;
    return last.state;
}

// Asking the driver anything is a third of what an unthrottled launch pays.
struct gpu_state *gpu_state_guess(uintptr_t stream) {
    struct context_name context = {0};
    if (last.is_only_gpu || (last.state && last.stream == stream &&
                             DRIVER(cuCtxGetCurrent, &context.pointer, 0, 0) == CUDA_SUCCESS &&
                             last.current == context.pointer))
        return last.state;
    return gpu_state_of(stream, &context);
}

// The states hold the parent's events and perhaps its lock. The child leaves them alone.
void gpu_state_after_fork(void) {
    static struct gpu_state *volatile inherited[REGION_GPUS]; // keeps a leak checker quiet
    for (int i = 0; i < REGION_GPUS; i++) {
        inherited[i] = states[i] ? states[i] : inherited[i];
        states[i] = NULL;
    }
    last.state = NULL;
    last.is_only_gpu = false;
}
