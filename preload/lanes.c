#include "lanes.h"

#include "books.h"
#include "contexts.h"
#include "driver.h"
#include "lock.h"
#include "report.h"
#include "rm.h"
#include <stdlib.h>

static struct lane *lanes[REGION_GPUS];

static _Thread_local struct {
    uintptr_t current, stream, context;
    uint64_t id;
    bool is_only_lane;
    struct lane *lane;
} last __attribute__((tls_model("initial-exec")));

enum answer {
    UNKNOWN,
    NO,
    YES
};

__attribute__((noinline)) static enum answer look_for_share(void) {
    LOCKED;
    return budget_has_share() ? YES : NO;
}

bool lanes_wanted(void) {
    static _Atomic enum answer wanted;
    if (wanted == UNKNOWN)
        wanted = look_for_share();
    return wanted == YES;
}

static struct lane *lane_of_context(uintptr_t context) {
    uint8_t uuid[UUID_SIZE];
    int device = 0;
    if (!context || DRIVER(cuCtxPushCurrent_v2, context, 0, 0) != CUDA_SUCCESS)
        return NULL;
    int status = DRIVER(cuCtxGetDevice, &device, 0, 0);
    DRIVER(cuCtxPopCurrent_v2, &context, 0, 0);
    if (status != CUDA_SUCCESS || DRIVER(cuDeviceGetUuid, uuid, device, 0) != CUDA_SUCCESS)
        return NULL;

    LOCKED;
    int gpu = budget_find_gpu(uuid);
    if (gpu == NO_BUDGET)
        return NULL;
    if (!lanes[gpu] && (lanes[gpu] = calloc(1, sizeof(struct lane)))) {
        lanes[gpu]->gpu = gpu;
        lanes[gpu]->limits = budget_limits();
        lanes[gpu]->ledger = budget_ledger();
        lanes[gpu]->pace = &budget_ledger()->gpus[gpu].pace;
    }
    return lanes[gpu];
}

__attribute__((noinline)) struct lane *lane_of(uintptr_t stream, uintptr_t *context) {
    uintptr_t current = 0;
    if (DRIVER(cuCtxGetCurrent, &current, 0, 0) != CUDA_SUCCESS)
        return NULL;
    *context = current;
    if (stream > PER_THREAD_STREAM && DRIVER(cuStreamGetCtx, stream, context, 0) != CUDA_SUCCESS)
        return NULL;
    uint64_t id = contexts_identify(*context);
    if (!last.lane || last.id != id || last.context != *context || id == UNKNOWN_CONTEXT)
        last.lane = lane_of_context(*context);
    last.current = current;
    last.stream = stream;
    last.context = *context;
    last.id = id;
    last.is_only_lane = last.lane && last.lane->limits->header.gpu_count == 1;
    return last.lane;
}

// Asking the driver anything is a third of what an unthrottled launch pays.
struct lane *lane_guess(uintptr_t stream) {
    uintptr_t context = 0;
    if (last.is_only_lane ||
        (last.lane && last.stream == stream &&
         DRIVER(cuCtxGetCurrent, &context, 0, 0) == CUDA_SUCCESS && last.current == context))
        return last.lane;
    return lane_of(stream, &context);
}

struct terms lane_terms(const struct lane *lane) {
    uint64_t share = lane->limits->gpus[lane->gpu].compute;
    if (share == 0 || share > WHOLE_GPU || lane->limits->audit)
        share = WHOLE_GPU;
    return (struct terms){share, lane->limits->lend != 0};
}

// The driver gives PIDs as the caller's namespace has them, and so do the slots.
static bool is_ours(const struct ledger *ledger, uint32_t pid) {
    uint64_t used = ledger->slots_used;
    for (uint64_t i = 0; i < used && i < REGION_SLOTS; i++) {
        const word *earlier = ledger->slots[i].earlier_pids;
        if (ledger->slots[i].pid == pid || earlier[0] == pid || earlier[1] == pid ||
            earlier[2] == pid)
            return true;
    }
    return false;
}

void lane_poll(struct lane *lane, uint64_t now, bool waiting) {
    if (!pace_claim_poll(lane->pace, now, waiting))
        return;
    struct reading readings[RM_READINGS];
    unsigned count = query_readings(books_device(lane->gpu), readings);
    for (unsigned i = 0; i < count; i++)
        readings[i].ours = readings[i].pid && is_ours(lane->ledger, readings[i].pid);
    if (count == 0)
        report_share("cannot read the GPU's utilisation, so the compute share is held less exactly "
                     "and no time is lent");
    pace_end_poll(lane->pace, lane_terms(lane), readings, count, now);
}

// The lanes hold the parent's events and perhaps its lock. They are left where they lie.
void lanes_after_fork(void) {
    static struct lane *volatile inherited[REGION_GPUS]; // keeps a program's leak checker quiet
    for (int i = 0; i < REGION_GPUS; i++) {
        inherited[i] = lanes[i] ? lanes[i] : inherited[i];
        lanes[i] = NULL;
    }
    last.lane = NULL;
    last.is_only_lane = false;
}
