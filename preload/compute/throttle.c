#include "compute/throttle.h"

#include "compute/accounting.h"
#include "compute/calibration.h"
#include "compute/cap.h"
#include "compute/fairness.h"
#include "os/clock.h"
#include "os/log.h"
#include "os/minmax.h"
#include "region/ledger.h"
#include <errno.h>

// Launches are added up in the process, and go to the ledger in amounts of at least this. Doing
// so takes about 3 us, and the neighbours' view of the process is behind by one amount.
#define SETTLE_ALONE_AT MILLISECOND
#define SETTLE_AT (500 * MICROSECOND)
#define MIN_SETTLE_AT (50 * MICROSECOND)
// A waiting launch pays this much at most beforehand. With less than a launch's cost, a fence's
// processes all launch together and then all wait.
#define DEPOSIT (50 * MILLISECOND)
// A fence at its cap rests for about ten time slices, so that a neighbour gets clean timings.
#define MIN_REST (20 * MILLISECOND)
#define MAX_SLEEP (50 * MILLISECOND) // a changed share must show within 200 ms
#define MIN_POLL (20 * MICROSECOND)  // about what waking a thread takes
#define MAX_POLL MILLISECOND
// This keeps the GPU busy while a thread wakes and launches. Beside a service on an H200, ResNet-50
// kept 83% of the spare time with 40 us and 85% with this, and requests took no longer.
#define MIN_QUEUE (140 * MICROSECOND)
// A stream may be waiting for work that is yet to be launched, so every wait for the GPU must end.
#define MAX_FIRST_TIMING (5 * SECOND)
#define GRACE (100 * MILLISECOND)

static atomic_bool has_captured;

struct launch {
    const struct cuda_call *call;
    uintptr_t stream;
    struct context_name context;
    uint64_t key;
    struct gpu_state *state;
    struct cost *cost;
    bool timed;
    uint64_t arrived_at, now;

    // These are from the latest look.
    struct verdict verdict;
    uint64_t queue_full_until; // when to look at this process's queue again, or 0 if it has room
    uint64_t next_finish;      // when the queued work can be done, or 0 if no sample is running
    uint64_t busy_until;       // when the accounts expect it to be done
    bool is_queue_unknown;     // only a timing can show how much work is queued
};

void throttle_expect_captures(void) {
    has_captured = true;
}

// An error counts too: the launch will give it, and the stream is best left alone.
__attribute__((noinline)) static bool is_capturing(uintptr_t stream) {
    int status = 0;
    return DRIVER(cuStreamIsCapturing, stream, &status, 0) != CUDA_SUCCESS || status != 0;
}

static struct terms own_terms(const struct launch *launch) {
    return terms_of(launch->state->limits, launch->state->gpu);
}

// Takes the state's lock and returns the context's timer, or returns NULL without the lock.
static struct timer *try_lock(const struct launch *launch) {
    struct gpu_state *state = launch->state;
    if (atomic_exchange(&state->locked, true))
        return NULL;
    struct timer *timer = timer_of(&state->timers, launch->context.pointer, launch->context.id);
    if (!timer)
        state->locked = false;
    return timer;
}

// The first of several workers to launch cannot see from their work that the others are starting.
static unsigned starting_processes(const struct gpu_state *state) {
    unsigned attached = state->progress.finished == 0 ? ledger_slots_used(state->ledger) : 0;
    return (unsigned)max(state->siblings.recent + 1, attached);
}

// Without this, a thousand launches of unknown cost could be queued before the first had run.
static bool awaits_timing(const struct launch *launch, const struct timer *timer) {
    unsigned processes = starting_processes(launch->state);
    return launch->cost->timings == 0 && timer->running > 0 &&
           (cost_is_overdue(launch->cost, processes) || !timer_has_room(timer, true, 0)) &&
           launch->now < timer_oldest(timer, launch->key)->launched_at + MAX_FIRST_TIMING;
}

// Neither the cap nor a bound on the queue means anything behind work that was never counted.
static bool awaits_uncounted_work(const struct launch *launch, const struct timer *timer) {
    uint64_t resumed_at = launch->state->progress.resumed_at;
    return resumed_at != 0 && timer->running > 0 && launch->now < resumed_at + MAX_FIRST_TIMING;
}

static uint64_t queue_full_until(const struct launch *launch, const struct timer *timer) {
    struct terms terms = own_terms(launch);
    bool never_waits = terms.audit || (terms.share == WHOLE && !launch->state->has_neighbours);
    if (!never_waits && launch->is_queue_unknown) {
        uint64_t waited = subtract_or_zero(launch->now, timer->samples[0].launched_at);
        return launch->now + min(max(waited / 4, MIN_POLL), MAX_POLL);
    }
    uint64_t allowed = launch->verdict.max_queue;
    if (launch->verdict.is_beside_service) // A request would wait for this launch too.
        allowed = max(subtract_or_zero(allowed, launch->cost->mean), MIN_QUEUE);
    uint64_t excess = subtract_or_zero(launch->state->progress.remaining, allowed);
    if (never_waits || excess == 0 || !timer_next_due(timer, launch->now))
        return 0;
    // Beyond its own time, the excess is waiting for other processes' slices.
    uint64_t longest = min(launch->verdict.max_queue / 2, MAX_POLL);
    uint64_t again = min((launch->now - launch->arrived_at) / 4, longest);
    return launch->now + max(max(min(excess, MAX_POLL), again), MIN_POLL);
}

// Brings the accounts up to date, and finds out whether the launch has to wait.
static void look(struct launch *launch) {
    struct gpu_state *state = launch->state;
    struct timer *timer = try_lock(launch);
    launch->queue_full_until = 0;
    launch->next_finish = 0;
    if (!timer) {
        uint64_t until = state->yield_until;
        launch->verdict.yield_until = until > launch->now ? until : 0;
        launch->verdict.yield_to = state->yield_to;
        return;
    }
    accounting_update(state, timer, launch->stream, launch->now);
    if (atomic_exchange(&state->has_paused, false)) {
        state->progress.resumed_at = launch->now;
        launch->timed = true;
    }
    struct standing standing = {
        .id = state->limits->id,
        .wants_turns = state->siblings.turn_until > launch->now,
        .terms = own_terms(launch),
        .usage = state->siblings.usage,
        .charged = state->siblings.charged,
        .recent = state->contention.recent,
        .cost = launch->cost->mean,
        .is_yielding = launch->verdict.yield_until != 0,
        .busy = state->contention.busy,
    };
    launch->verdict = fairness_decide(&state->neighbours, standing, launch->now);
    state->gpu_ledger->sharing.entitled = launch->verdict.entitled;
    state->yield_until = launch->verdict.yield_until;
    state->yield_to = launch->verdict.yield_to;
    uint64_t step = launch->verdict.max_queue / 2;
    uint64_t most = state->has_neighbours ? SETTLE_AT : SETTLE_ALONE_AT;
    state->settle_at = min(max(step, MIN_SETTLE_AT), most);
    // A bounded queue needs events all along it, unless it is short and nobody else holds it up.
    bool is_in_doubt = state->contention.busy > 0 || state->progress.remaining > step;
    launch->timed |= is_in_doubt && state->launched + standing.cost - state->timed_so_far >= step;
    launch->busy_until = state->progress.busy_until;
    launch->is_queue_unknown = awaits_timing(launch, timer) || awaits_uncounted_work(launch, timer);
    launch->queue_full_until = queue_full_until(launch, timer);
    if (launch->verdict.is_beside_service &&
        (launch->queue_full_until || (standing.wants_turns && launch->verdict.yield_until)))
        state->activity->turn_until = max(launch->now, launch->verdict.yield_until) + WANTS_TURNS;
    // Neighbours that yield do not delay the work, and must hear at once that it has ended.
    if (timer_next_due(timer, launch->now))
        launch->next_finish = launch->now + max(state->progress.remaining, MAX_POLL);
    state->locked = false;
}

// Returns how long it slept.
static uint64_t sleep_and_look(struct launch *launch, uint64_t until) {
    uint64_t before = launch->now;
    bool is_queue_short = launch->verdict.max_queue < MILLISECOND;
    launch->now = is_queue_short ? clock_sleep_exactly_until(until) : clock_sleep_until(until);
    look(launch);
    return launch->now - before;
}

// An awaited timing can be behind seconds of work from before the share, which the accounts know
// nothing of. The fence is not idle in that time, so it saves nothing up.
static void wait_for_queue(struct launch *launch) {
    struct gpu_ledger *ledger = launch->state->gpu_ledger;
    bool was_queue_unknown = launch->is_queue_unknown;
    uint64_t paid_until = cap_paid_until(ledger, own_terms(launch), launch->now);
    uint64_t expected_end = max(launch->busy_until, launch->now);
    while (launch->queue_full_until)
        sleep_and_look(launch, launch->queue_full_until);
    if (was_queue_unknown && launch->now > expected_end)
        cap_forgo_savings(ledger, min(paid_until + launch->now - expected_end, launch->now));
}

// The turn is fixed on arrival, so the fence's other processes cannot starve this one. Paying a
// deposit then keeps their turns apart, and is all the debt that a process leaves if it dies
// waiting. Returns the deposit.
static uint64_t wait_for_cap(struct launch *launch) {
    struct gpu_ledger *ledger = launch->state->gpu_ledger;
    uint64_t turn = cap_paid_until(ledger, own_terms(launch), launch->now);
    if (turn <= launch->now || launch->state->launched < launch->state->allowed_until)
        return 0;
    uint64_t deposit = min(launch->cost->mean, DEPOSIT);
    cap_pay(ledger, own_terms(launch), (int64_t)deposit, launch->now, launch->now);
    uint64_t rested_at = launch->now + MIN_REST;
    for (;;) {
        // A raised share or a refund brings the turn forward.
        uint64_t paid_until = cap_paid_until(ledger, own_terms(launch), launch->now);
        uint64_t until = max(min(turn, paid_until), rested_at);
        if (launch->now >= until)
            break;
        launch->state->activity->capped_at = launch->now;
        accounting_calibrate(launch->state, true, launch->now);
        until = min(until, launch->now + MAX_SLEEP);
        if (launch->next_finish)
            until = min(until, launch->next_finish);
        uint64_t slept = sleep_and_look(launch, until);
        ledger->pace.throttled += slept;
        waits_note(&launch->state->waits, WAIT_FOR_SHARE, slept, launch->now);
    }
    // A turn of one launch would leave next to nothing to the process with the smallest kernels.
    if (launch->state->siblings.recent > 0)
        launch->state->allowed_until = launch->state->launched + TIME_SLICE;
    return deposit;
}

static void wait_for_neighbours(struct launch *launch) {
    struct sharing *sharing = &launch->state->gpu_ledger->sharing;
    while (launch->verdict.yield_until) {
        sharing->yielded_to = launch->verdict.yield_to;
        uint64_t slept = sleep_and_look(launch, launch->verdict.yield_until);
        sharing->yielded += slept;
        waits_note(&launch->state->waits, WAIT_FOR_NEIGHBOURS, slept, launch->now);
    }
}

static int launch_timed(const struct launch *launch, struct timer *timer, struct sample details) {
    struct gpu_state *state = launch->state;
    struct sample *sample = NULL;
    int result = timer_launch(timer, launch->call, launch->stream, &sample);
    if (sample) {
        details.start = sample->start;
        details.stop = sample->stop;
        details.launched_at = sample->launched_at;
        details.overhead = sample->overhead;
        details.host_time = sample->host_time;
        details.was_queued = sample->was_queued;
        *sample = details;
        state->gpu_ledger->pace.blind &= ~(uint64_t)BLIND_UNTIMED;
    } else if (result == CUDA_SUCCESS) {
        state->gpu_ledger->pace.blind |= BLIND_UNTIMED;
        log_share_problem(
            "cannot time launches with CUDA events, so the compute share is held only "
            "roughly, if at all");
    }
    state->timed_so_far = state->progress.counted;
    return result;
}

static int publish_and_launch(const struct launch *launch, uint64_t estimate) {
    struct gpu_state *state = launch->state;
    struct timer *timer = try_lock(launch);
    if (!timer)
        return call_driver(launch->call);
    bool is_first = launch->cost->timings == 0;
    accounting_publish(state, launch->now);
    if (launch->timed)
        cost_schedule(launch->cost, mix(state->launched, launch->now), launch->now);
    if (!launch->timed || !timer_has_room(timer, is_first, state->progress.counted)) {
        state->locked = false;
        return call_driver(launch->call);
    }
    uint64_t backlog = subtract_or_zero(state->progress.busy_until, launch->now);
    struct sample details = {
        .key = launch->key,
        .estimate = estimate,
        .due_by = launch->now + 2 * backlog + GRACE,
        .launched_so_far = state->progress.counted,
        .others_in_flight = state->contention.in_flight,
        .processes = state->contention.recent,
        .is_first = is_first,
        .may_have_company = state->contention.surely_done > launch->now,
    };
    int result = launch_timed(launch, timer, details);
    state->locked = false;
    return result;
}

__attribute__((noinline)) static int settle_and_launch(struct launch *launch) {
    struct gpu_state *state = launch->state;
    if (gpu_state_of(launch->stream, &launch->context) != state)
        return call_driver(launch->call);
    if (is_capturing(launch->stream)) { // by a function that is not interposed
        throttle_expect_captures();
        return call_driver(launch->call);
    }
    int saved_errno = errno;
    launch->now = clock_now();
    launch->arrived_at = launch->now;
    uint64_t launches = atomic_exchange(&state->launches, 0) + 1;
    calibration_note_launches(&state->gpu_ledger->calibration, launches, launch->stream);
    launch->timed |= picker_count(&state->picker, launches, launch->now);
    accounting_charge(state, atomic_exchange(&state->owed, 0), launches - 1, 0, launch->now);
    look(launch);
    if (launch->queue_full_until)
        wait_for_queue(launch);
    // Only the readings know what other processes have launched before their first timings.
    if (state->siblings.recent > 0 && cost_is_new(launch->cost))
        accounting_calibrate(state, true, launch->now);
    uint64_t deposit = wait_for_cap(launch);
    wait_for_neighbours(launch);

    uint64_t estimate = launch->cost->mean;
    accounting_charge(state, estimate, 1, deposit, launch->now);
    int result = publish_and_launch(launch, estimate);
    accounting_calibrate(state, false, launch->now); // while the GPU has work
    errno = saved_errno;
    return result;
}

int throttle_launch(const struct cuda_call *call, uintptr_t stream, uint64_t key) {
    if (!stream)
        stream = call->per_thread ? PER_THREAD_STREAM : LEGACY_STREAM;
    struct gpu_state *state = gpu_state_guess(stream);
    if (!state || (has_captured && stream != LEGACY_STREAM && is_capturing(stream)))
        return call_driver(call);
    struct cost *cost = costs_find(&state->costs, key);
    bool timed =
        cost_note_launch(cost) || (cost_is_up_for_check(cost) && cost_is_stale(cost, clock_now()));
    uint64_t estimate = cost->mean;
    if (timed || state->owed + estimate >= state->settle_at ||
        state->launches + 1 >= state->picker.left) {
        return settle_and_launch(&(struct launch){.call = call,
                                                  .stream = stream,
                                                  .key = key,
                                                  .state = state,
                                                  .cost = cost,
                                                  .timed = timed});
    }
    add_relaxed(&state->owed, estimate);
    add_relaxed(&state->launches, 1);
    if (state->has_neighbours)
        accounting_note_launch(state, clock_now());
    return call_driver(call);
}
