#include "compute/activity.h"

#include "os/minmax.h"
#include <stdatomic.h>

// Another process may read the clock and publish between our reading of the clock and of its words.
#define MAX_SKEW (5 * MILLISECOND)
#define MAX_BACKLOG (60 * SECOND)
// A process corrects its time in flight at its next launch, by this much at most.
#define MAX_CORRECTION ((int64_t)(200 * MILLISECOND))

#define MAX_UNUSED_TURN (WHOLE * 3 / 4) // switching to a process and back takes time too
#define MAX_USAGE (((uint64_t)1 << USAGE_BITS) - 1)

static uint64_t ticks(uint64_t now) {
    return now >> USAGE_TICK_SHIFT << USAGE_BITS;
}

// Returns the microseconds in a usage word, faded to the present. The series stands in for exp,
// since the library does not link libm.
static uint64_t fade(uint64_t stored, uint64_t now) {
    int64_t age = (int64_t)(ticks(now) - (stored & ~MAX_USAGE)) >> USAGE_BITS;
    double x = (double)age * (1 << USAGE_TICK_SHIFT) / (double)USAGE_WINDOW;
    if (x < -1)
        return 0; // no clock of this machine wrote that
    if (x < 0)
        x = 0;
    double growth = 1 + x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4)));
    return (uint64_t)((double)(2 * (stored & MAX_USAGE)) / growth + 1) / 2;
}

void activity_add_usage(struct gpu_activity *activity, int64_t gpu_time, uint64_t now) {
    uint64_t seen = activity->usage;
    uint64_t next = 0;
    do {
        int64_t usage = (int64_t)fade(seen, now) + gpu_time / (int64_t)MICROSECOND;
        next = ticks(now) | (usage < 0 ? 0 : min((uint64_t)usage, MAX_USAGE));
    } while (!atomic_compare_exchange_weak(&activity->usage, &seen, next));
}

struct activity_summary activity_summarize(const struct gpu_activity *activity, int except,
                                           uint64_t now) {
    uint64_t turn_until = activity->turn_until;
    struct activity_summary summary = {
        .turn_until = turn_until <= now + MAX_SKEW ? turn_until : 0,
        .usage = fade(activity->usage, now) * MICROSECOND,
        .turn = WHOLE - min(activity->unused_turn, MAX_UNUSED_TURN),
        .capped_at = activity->capped_at,
        .charged = activity->charged,
        .in_flight = activity->in_flight,
    };
    for (int i = 0; i < ACTIVITY_PROCESSES; i++) {
        uint64_t seen_at = activity->processes[i].seen_at;
        if (seen_at == 0 || seen_at > now + MAX_SKEW)
            continue;
        uint64_t busy_until = min(activity->processes[i].busy_until, seen_at + MAX_BACKLOG);
        uint64_t backlog = subtract_or_zero(busy_until, now);
        summary.in_flight -= backlog;
        if (i == except)
            continue;
        uint64_t until = max(busy_until, seen_at);
        summary.seen_at = max(summary.seen_at, seen_at);
        summary.backlog += backlog;
        summary.work_until = max(summary.work_until, min(until, seen_at + MAX_SILENCE));
        summary.surely_done = max(summary.surely_done, until + (until - seen_at));
        summary.busy += until + LINGER > now;
        summary.recent += until + SECOND > now;
    }
    return summary;
}

void activity_add_contention(struct contention *contention, const struct activity_summary *activity,
                             uint64_t *counted, uint64_t elapsed) {
    int64_t most = (int64_t)(elapsed * activity->recent) + MAX_CORRECTION;
    int64_t growth = (int64_t)(activity->in_flight - *counted);
    if (*counted != 0 && growth >= -MAX_CORRECTION && growth <= most)
        contention->in_flight += (uint64_t)(growth * (int64_t)activity->turn / (int64_t)WHOLE);
    *counted = activity->in_flight;
    contention->backlog += activity->backlog;
    if (activity->recent > 0)
        contention->unused_turn = max(contention->unused_turn, WHOLE - activity->turn);
    contention->surely_done = max(contention->surely_done, activity->surely_done);
    contention->busy += activity->busy;
    contention->recent += activity->recent;
}

// A correction can make the figure larger than the number of processes, and makes up for one that
// was too small before.
uint64_t contention_since(const struct contention *contention, uint64_t in_flight, uint64_t span) {
    int64_t growth = (int64_t)(contention->in_flight - in_flight);
    int64_t most = (int64_t)(span * contention->recent * 5 / 4);
    return (uint64_t)clamp(growth, 0, most) * WHOLE / max(span, 1);
}
