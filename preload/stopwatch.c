#include "stopwatch.h"

#include "contexts.h"
#include "driver.h"
#include "pace.h"
#include <stdlib.h>
#include <string.h>

// Measured on an H200: in a busy stream two events add this much to a kernel. In an idle one they
// add the time that the launch takes on the host, which is seldom more than USUAL_LAUNCH.
#define QUEUED_OVERHEAD ((uint64_t)1300)
#define USUAL_LAUNCH (8 * MICROSECOND)
#define SLOW_LAUNCH (100 * MICROSECOND) // as when it loads or compiles the kernel
#define SPARSE (40 * MILLISECOND)
// A lap this old may be stuck in its stream, and no longer hides those behind it.
#define STUCK (50 * MILLISECOND)

struct stopwatch *stopwatch_of(struct stopwatch **list, uintptr_t context) {
    struct stopwatch *watch = *list;
    while (watch && watch->context != context)
        watch = watch->next;
    if (!watch) {
        if (!(watch = calloc(1, sizeof *watch)))
            return NULL;
        watch->next = *list;
        *list = watch;
    }
    uint64_t id = contexts_identify(context);
    if (watch->context != context || watch->context_id != id)
        *watch = (struct stopwatch){.next = watch->next, .context = context, .context_id = id};
    return watch;
}

bool stopwatch_has_room(const struct stopwatch *watch, bool urgent, uint64_t launched) {
    const unsigned laps = sizeof watch->laps / sizeof watch->laps[0];
    if (watch->running < laps / 2)
        return true;
    return watch->running < laps &&
           (urgent || launched - watch->laps[watch->running - 1].launched_so_far >= SPARSE);
}

const struct lap *stopwatch_oldest(const struct stopwatch *watch, uint64_t key) {
    for (unsigned i = 0; i < watch->running; i++) {
        if (watch->laps[i].key == key)
            return &watch->laps[i];
    }
    return watch->laps;
}

static bool make_event(uintptr_t context, uintptr_t *event) {
    uintptr_t made = 0;
    if (*event || DRIVER(cuCtxPushCurrent_v2, context, 0, 0) != CUDA_SUCCESS)
        return *event;
    if (DRIVER(cuEventCreate, &made, 0, 0) == CUDA_SUCCESS)
        *event = made;
    DRIVER(cuCtxPopCurrent_v2, &context, 0, 0);
    return *event;
}

struct lap *stopwatch_start(struct stopwatch *watch, uintptr_t stream) {
    struct lap *lap = &watch->laps[watch->running];
    bool started = make_event(watch->context, &lap->start) &&
                   make_event(watch->context, &lap->stop) &&
                   DRIVER(cuEventRecord, lap->start, stream, 0) == CUDA_SUCCESS;
    return started ? lap : NULL;
}

void stopwatch_stop(struct stopwatch *watch, uintptr_t stream, uint64_t host_time) {
    struct lap *lap = &watch->laps[watch->running];
    if (DRIVER(cuEventRecord, lap->stop, stream, 0) != CUDA_SUCCESS)
        return;
    bool idle = DRIVER(cuEventQuery, lap->start, 0, 0) == CUDA_SUCCESS;
    lap->host_was_slow = idle && host_time > SLOW_LAUNCH;
    lap->overhead = QUEUED_OVERHEAD;
    if (idle)
        lap->overhead = host_time < USUAL_LAUNCH || lap->host_was_slow ? host_time : USUAL_LAUNCH;
    watch->running++;
}

bool stopwatch_read(struct stopwatch *watch, uint64_t now, struct lap *lap, uint64_t *timing) {
    for (unsigned i = 0; i < watch->running;) {
        float milliseconds = 0;
        *lap = watch->laps[i];
        int status = DRIVER(cuEventElapsedTime, &milliseconds, lap->start, lap->stop);
        if (status == CUDA_NOT_READY) {
            if (now < lap->launched_at + STUCK)
                break;
            i++;
            continue;
        }
        watch->running--;
        memmove(&watch->laps[i], &watch->laps[i + 1], (watch->running - i) * sizeof *lap);
        watch->laps[watch->running] = *lap; // its events are used again
        if (status == CUDA_SUCCESS && milliseconds >= 0) {
            uint64_t distance = (uint64_t)((double)milliseconds * (double)MILLISECOND);
            *timing = distance > lap->overhead ? distance - lap->overhead : 0;
            return true;
        }
    }
    return false;
}
