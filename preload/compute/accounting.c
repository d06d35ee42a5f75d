#include "compute/accounting.h"

#include "compute/calibration.h"
#include "compute/cap.h"
#include "memory/tracker.h"
#include "nvidia/rm.h"
#include "os/log.h"
#include "os/minmax.h"
#include "region/ledger.h"

#define LIST_AGAIN (100 * MILLISECOND) // after a failure to list the neighbours
#define LONG_BURST (16 * TIME_SLICE)
// An unknown process is taken to synchronise every 5 ms, and so to use this part of its slices.
#define UNKNOWN_TURN (WHOLE * 5 / 6)
#define MAX_ELAPSED (60 * SECOND)
// A process whose sample is still running says that it will be in flight for at least this long.
#define MIN_BACKLOG (200 * MICROSECOND)

static struct terms own_terms(const struct gpu_state *state) {
    return terms_of(state->limits, state->gpu);
}

static void charge(struct gpu_state *state, int64_t gpu_time, uint64_t launched_at, uint64_t now) {
    cap_pay(state->gpu_ledger, own_terms(state), gpu_time, launched_at, now);
    cap_count(state->gpu_ledger, gpu_time);
    state->activity->charged += (uint64_t)gpu_time;
    activity_add_usage(state->activity, gpu_time, now);
}

static int64_t calibrated(const struct gpu_state *state, uint64_t cost, uint64_t launches) {
    return (int64_t)calibration_apply(&state->gpu_ledger->calibration, cost, launches);
}

void accounting_charge(struct gpu_state *state, uint64_t cost, uint64_t launches, uint64_t prepaid,
                       uint64_t now) {
    state->launched += cost;
    // Neighbours yield to a priority between its kernels too, so that time is part of its usage.
    uint64_t gaps = subtract_or_zero(atomic_exchange(&state->launching, 0), cost);
    if (gaps > 0 && own_terms(state).priority)
        activity_add_usage(state->activity, (int64_t)gaps, now);
    charge(state, calibrated(state, cost, launches), now, now);
    if (prepaid > 0)
        cap_pay(state->gpu_ledger, own_terms(state), -(int64_t)prepaid, now, now);
}

// From driver 570 on, the readings have PIDs as the caller's namespace has them, and so do the
// slots.
static bool is_ours(const struct ledger *ledger, uint32_t pid) {
    for (unsigned i = 0, n = ledger_slots_used(ledger); i < n; i++) {
        const word *earlier = ledger->slots[i].earlier_pids;
        if (ledger->slots[i].pid == pid || earlier[0] == pid || earlier[1] == pid ||
            earlier[2] == pid)
            return true;
    }
    return false;
}

void accounting_calibrate(struct gpu_state *state, bool is_waiting, uint64_t now) {
    if (!calibration_claim(state->gpu_ledger, own_terms(state), is_waiting, now))
        return;
    struct handle device = tracker_device((int)state->gpu);
    if (!device.client || atomic_exchange(&state->locked, true))
        return; // the process is checkpointed, or another thread is busy here
    struct known_work known = {
        .own = activity_summarize(state->activity, -1, now),
        .neighbours = state->neighbours.totals,
    };
    state->locked = false;

    struct reading readings[RM_READINGS];
    unsigned count = query_readings(device, readings);
    for (unsigned i = 0; i < count; i++)
        readings[i].ours = readings[i].pid && is_ours(state->ledger, readings[i].pid);
    if (count == 0 && own_terms(state).share != 0)
        log_share_problem(
            "cannot read the GPU's utilisation, so the compute share is held less exactly "
            "and no time is lent");
    int64_t missed = calibration_update(state->gpu_ledger, readings, count, &known, now);
    charge(state, missed, subtract_or_zero(now, READING_PERIOD), now);
}

static void read_contention(struct gpu_state *state, uint64_t elapsed, uint64_t now) {
    uint64_t generation = gpu_state_generation();
    if (generation != state->generation ||
        (!state->is_listed && now > state->listed_at + LIST_AGAIN)) {
        state->generation = generation;
        state->listed_at = now;
        state->is_listed = neighbours_list(&state->neighbours, state->limits, state->gpu);
        state->has_neighbours = state->neighbours.count > 0;
    }
    int own_index = (int)(state->entry - state->activity->processes);
    state->siblings = activity_summarize(state->activity, own_index, now);
    state->siblings.in_flight -=
        state->progress.published - subtract_or_zero(state->progress.busy_until, now);
    state->contention = (struct contention){.in_flight = state->contention.in_flight};
    activity_add_contention(&state->contention, &state->siblings, &state->siblings_counted,
                            elapsed);
    state->is_listed &= neighbours_read(&state->neighbours, &state->contention, elapsed, now);
}

struct update {
    struct gpu_state *state;
    uint64_t now;
    uint64_t unknown;  // how often an unknown process has work, in thousandths
    uint64_t measured; // the elapsed time of the samples that have finished
};

// Replaces the estimate that a timed launch was charged by what it really took.
static void settle_sample(void *data, const struct sample *sample, uint64_t elapsed) {
    struct update *update = data;
    struct gpu_state *state = update->state;
    state->progress.finished = max(state->progress.finished, sample->launched_so_far);
    if (sample->launched_at >= state->progress.resumed_at)
        state->progress.resumed_at = 0;
    struct cost *cost = costs_find(&state->costs, sample->key);
    if (sample->host_time > elapsed / 8 && cost->timings > 0)
        return; // the host stalled, so the timing says little
    update->measured += elapsed;

    uint64_t span = min(subtract_or_zero(update->now, sample->launched_at), MAX_ELAPSED);
    struct timing timing = {
        .elapsed = elapsed,
        .contention = contention_since(&state->contention, sample->others_in_flight, span),
        .processes = (unsigned)max(sample->processes, state->contention.recent),
        .has_unknown = update->unknown > 0,
        .was_queued = sample->was_queued,
        .may_have_company = sample->may_have_company,
        .briefest_turn = TIME_SLICE * (WHOLE - state->contention.unused_turn) / WHOLE,
    };
    // Processes that start together do not know their costs yet, and so publish too little.
    if (sample->is_first)
        timing.contention = timing.processes * WHOLE;
    timing.contention += update->unknown * UNKNOWN_TURN / WHOLE;
    timing.processes += timing.has_unknown;
    if (timing.has_unknown)
        timing.briefest_turn = 0;

    uint64_t own = cost_learn(cost, timing);
    state->gpu_ledger->calibration.cost += own - sample->estimate;
    charge(state, calibrated(state, own, 1) - calibrated(state, sample->estimate, 1),
           sample->launched_at, update->now);
}

static void count_launches(struct gpu_state *state) {
    uint64_t launched = state->launched;
    state->progress.remaining += launched - state->progress.counted;
    state->progress.counted = launched;
}

// A process gives up the rest of its time slice when its queue is empty, as after synchronising.
static void note_burst(struct gpu_state *state, bool has_ended) {
    struct progress *progress = &state->progress;
    uint64_t work = progress->counted - progress->burst_began;
    if (work == 0 || (!has_ended && work < LONG_BURST))
        return;
    progress->burst_began = progress->counted;
    uint64_t turns = has_ended ? (work + TIME_SLICE - 1) / TIME_SLICE * TIME_SLICE : work;
    progress->recent_work = progress->recent_work * 7 / 8 + work;
    progress->recent_turns = progress->recent_turns * 7 / 8 + turns;
    state->activity->unused_turn = WHOLE - WHOLE * progress->recent_work / progress->recent_turns;
}

// Returns how long other processes' turns are expected to delay this one's queued work.
static uint64_t expected_delay(const struct gpu_state *state) {
    const struct contention *contention = &state->contention;
    uint64_t remaining = state->progress.remaining;
    uint64_t round = contention->busy * (TIME_SLICE + 2 * SWITCH);
    uint64_t delay = remaining * (round / MICROSECOND) / (TIME_SLICE / MICROSECOND);
    if (remaining == 0)
        return 0;
    // Neighbours add nothing while a priority has work, so it waits for what they have queued.
    if (own_terms(state).priority)
        return min(max(delay, round), contention->backlog + SWITCH);
    // The others' backlogs count each other's time.
    uint64_t others_work = contention->backlog / (contention->busy + 1);
    // However little work it has, it waits for a whole round.
    return max(delay, min(round, others_work));
}

static void publish(struct gpu_state *state, bool is_running, uint64_t now) {
    struct progress *progress = &state->progress;
    uint64_t unknown = min(state->gpu_ledger->calibration.unknown, WHOLE);
    uint64_t delay = expected_delay(state);
    uint64_t backlog = progress->remaining + delay + progress->remaining * unknown / WHOLE;
    if (is_running) {
        backlog = max(backlog, MIN_BACKLOG);
        state->entry->seen_at = now;
    }
    progress->busy_until = now + backlog;
    if (backlog > 0 || state->entry->busy_until > now)
        state->entry->busy_until = progress->busy_until;
    uint64_t total = progress->in_flight + backlog;
    state->activity->in_flight += total - progress->published;
    progress->published = total;
}

// The GPU is taken to have given this process an equal part of the time. Events then bound that: it
// has done what came before a finished sample, and nothing that came after a running one.
void accounting_update(struct gpu_state *state, struct timer *timer, uintptr_t stream,
                       uint64_t now) {
    struct progress *progress = &state->progress;
    struct calibration *calibration = &state->gpu_ledger->calibration;
    now = max(now, progress->updated_at);
    uint64_t elapsed = min(now - progress->updated_at, MAX_ELAPSED);
    uint64_t others_before = state->contention.in_flight;
    read_contention(state, elapsed, now);
    struct update update = {
        .state = state, .now = now, .unknown = min(calibration->unknown, WHOLE)};
    timer_collect(timer, stream, settle_sample, &update);

    count_launches(state);
    uint64_t others = contention_since(&state->contention, others_before, elapsed);
    uint64_t stretch = WHOLE + others + update.unknown;
    uint64_t before = progress->remaining;
    const struct sample *running = timer_next_due(timer, now);
    uint64_t remaining = subtract_or_zero(before, elapsed * WHOLE / stretch);
    if (running)
        remaining = max(remaining, progress->counted - running->launched_so_far);
    progress->remaining = min(remaining, progress->counted - progress->finished);

    // Work also waits for the others' turns before its first. With that counted, the worst of 99
    // random mixes on the simulator missed its target by 1.1 points, and otherwise by 2.8.
    uint64_t first_wait = before > 0 ? others * TIME_SLICE / WHOLE : 0;
    uint64_t busy_for = max(before * stretch / WHOLE + first_wait, update.measured);
    bool was_running = running && running->launched_at + MIN_BACKLOG < now;
    progress->in_flight += was_running ? elapsed : min(busy_for, elapsed);
    progress->updated_at = now;
    calibration->cost += before - progress->remaining;
    note_burst(state, !running && progress->remaining == 0);
    publish(state, running != NULL, now);
}

void accounting_publish(struct gpu_state *state, uint64_t now) {
    count_launches(state);
    publish(state, true, max(now, state->progress.updated_at));
}
