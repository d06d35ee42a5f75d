#include "throttle.h"

#include "lanes.h"
#include "report.h"
#include "stopwatch.h"
#include <time.h>

// Launches are added up in the process, and go to the ledger in amounts of at least this.
#define SETTLE_AT (500 * MICROSECOND)
#define DEPOSIT (10 * MILLISECOND)
#define LONGEST_SLEEP (200 * MILLISECOND) // the terms may change meanwhile
// Borrowed time cannot be taken back once it is queued.
#define MOST_BORROWED_QUEUE (100 * MILLISECOND)
// A stream may be waiting for work that is yet to be launched, so waiting for it must end.
#define PATIENCE (5 * SECOND)
// Prices say when to time a launch, but a price that is far too low would say so far too late.
#define TIME_AT_LEAST_EVERY (100 * MILLISECOND)

static atomic_bool has_captured;

struct launch {
    const struct cuda_call *call;
    uintptr_t stream, context;
    uint64_t key;
    struct lane *lane;
    struct price *price;
    bool timed;
};

void throttle_expect_captures(void) {
    has_captured = true;
}

static uint64_t clock_now(void) {
    struct timespec now = {0};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

// A signal may end it early. Returns the time.
static uint64_t sleep_until(uint64_t instant) {
    struct timespec until = {(time_t)(instant / SECOND), (long)(instant % SECOND)};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
    return clock_now();
}

// An error counts too: the launch will give it, and the stream is best left alone.
__attribute__((noinline)) static bool is_capturing(uintptr_t stream) {
    int status = 0;
    return DRIVER(cuStreamIsCapturing, stream, &status, 0) != CUDA_SUCCESS || status != 0;
}

// Asking after an event would break another thread's capture, unless this thread's mode is relaxed.
struct hold {
    struct stopwatch *watch;
    int capture_mode;
};

static void drop_stopwatch(struct lane *lane, struct hold *hold) {
    DRIVER(cuThreadExchangeStreamCaptureMode, &hold->capture_mode, 0, 0);
    lane->timing = false;
}

// Whoever has the lock may be blocked in the driver until our launch runs, so we never wait for it.
static bool take_stopwatch(const struct launch *launch, struct hold *hold) {
    enum {
        RELAXED = 2
    };
    if (atomic_exchange(&launch->lane->timing, true))
        return false;
    hold->capture_mode = RELAXED;
    DRIVER(cuThreadExchangeStreamCaptureMode, &hold->capture_mode, 0, 0);
    if (!(hold->watch = stopwatch_of(&launch->lane->stopwatches, launch->context)))
        drop_stopwatch(launch->lane, hold);
    return hold->watch;
}

static void learn(struct lane *lane, struct stopwatch *watch, uint64_t now) {
    struct lap lap;
    uint64_t timing = 0;
    while (stopwatch_read(watch, now, &lap, &timing)) {
        if (lap.launched_so_far > lane->finished) {
            pace_note_finished(lane->pace, lap.launched_so_far - lane->finished);
            lane->finished = lap.launched_so_far;
        }
        struct price *price = prices_find(&lane->prices, lap.key);
        if (lap.host_was_slow && lap.overhead > timing && price->timings > 0)
            continue; // more doubt than timing
        struct lesson lesson =
            price_learn(price, timing, pace_stretch(lane->pace, lane_terms(lane)));
        lane->owed += lesson.arrears;
        if (lesson.interrupted && !lap.host_was_slow)
            pace_note_interruption(lane->pace, now);
    }
}

// A thousand launches of unknown cost can be queued before the first has run.
static bool awaits_price(const struct launch *launch, const struct stopwatch *watch, uint64_t now) {
    return launch->price->timings == 0 &&
           (price_is_overdue(launch->price) || !stopwatch_has_room(watch, true, 0)) &&
           now < stopwatch_oldest(watch, launch->key)->launched_at + PATIENCE;
}

// Learns from finished laps, and returns whether the launch should wait for more to finish.
static bool is_too_far_ahead(const struct launch *launch, uint64_t now) {
    struct lane *lane = launch->lane;
    struct hold hold;
    if (!take_stopwatch(launch, &hold))
        return false;
    learn(lane, hold.watch, now);
    const struct lap *oldest = &hold.watch->laps[0];
    struct terms terms = lane_terms(lane);
    bool ahead = terms.share < WHOLE_GPU && hold.watch->running &&
                 (awaits_price(launch, hold.watch, now) ||
                  (pace_is_borrowing(lane->pace, terms) && now < oldest->launched_at + PATIENCE &&
                   lane->launched - oldest->launched_so_far > MOST_BORROWED_QUEUE));
    drop_stopwatch(lane, &hold);
    return ahead;
}

// The turn is fixed on arrival, so other processes cannot starve this one. Paying a deposit then
// keeps their turns apart, and is all the debt that a process leaves if it dies waiting.
static void wait_and_pay(struct lane *lane, uint64_t owed, uint64_t now) {
    uint64_t turn = pace_turn(lane->pace, lane_terms(lane), now);
    uint64_t deposit = owed < DEPOSIT ? owed : DEPOSIT;
    pace_charge(lane->pace, lane_terms(lane), deposit, now);
    lane_poll(lane, now, turn > now);
    while (now < turn && !pace_is_free(lane->pace, lane_terms(lane))) {
        uint64_t woken = sleep_until(turn - now < LONGEST_SLEEP ? turn : now + LONGEST_SLEEP);
        lane->pace->throttled += woken - now;
        if ((now = woken) < turn)
            lane_poll(lane, now, true);
    }
    if (owed > deposit)
        pace_charge(lane->pace, lane_terms(lane), owed - deposit, now);
}

static int launch_timed(const struct launch *launch) {
    struct lane *lane = launch->lane;
    struct hold hold;
    if (!take_stopwatch(launch, &hold))
        return call_driver(launch->call);
    bool room = stopwatch_has_room(hold.watch, launch->price->timings == 0, lane->launched);
    struct lap *lap = room ? stopwatch_start(hold.watch, launch->stream) : NULL;
    uint64_t before = clock_now();
    int result = call_driver(launch->call);
    if (lap && result == CUDA_SUCCESS) {
        lap->key = launch->key;
        lap->launched_at = clock_now();
        lap->launched_so_far = lane->launched;
        stopwatch_stop(hold.watch, launch->stream, lap->launched_at - before);
        lane->pace->blind &= ~(uint64_t)BLIND_UNTIMED;
    } else if (room && result == CUDA_SUCCESS) {
        lane->pace->blind |= BLIND_UNTIMED;
        report_share("cannot time launches with CUDA events, so the compute share is held only "
                     "roughly, if at all");
    }
    lane->timed_at = before;
    price_schedule(launch->price, mix(launch->key, before));
    drop_stopwatch(lane, &hold);
    return result;
}

__attribute__((noinline)) static int settle_and_launch(struct launch *launch) {
    struct lane *lane = launch->lane;
    if (lane_of(launch->stream, &launch->context) != lane)
        return call_driver(launch->call);
    if (is_capturing(launch->stream)) { // by a function that is not hooked
        throttle_expect_captures();
        return call_driver(launch->call);
    }
    uint64_t now = clock_now();
    launch->timed |= now > lane->timed_at + TIME_AT_LEAST_EVERY;
    for (uint64_t nap = 20 * MICROSECOND; is_too_far_ahead(launch, now);) {
        now = sleep_until(now + nap);
        nap += nap < MILLISECOND ? nap : 0;
    }
    uint64_t earlier = atomic_exchange(&lane->owed, 0);
    uint64_t amount = launch->price->amount;
    lane->launched += earlier + amount;
    pace_charge(lane->pace, lane_terms(lane), earlier, now);
    wait_and_pay(lane, amount, now);
    return launch->timed ? launch_timed(launch) : call_driver(launch->call);
}

int throttle_launch(const struct cuda_call *call, uintptr_t stream, uint64_t key) {
    struct launch launch = {.call = call, .stream = stream, .key = key};
    if (!(launch.lane = lane_guess(stream)) ||
        (has_captured && stream != LEGACY_STREAM && is_capturing(stream)))
        return call_driver(call);
    launch.price = prices_find(&launch.lane->prices, key);
    launch.timed = price_note_launch(launch.price);
    uint64_t owed = launch.lane->owed + launch.price->amount;
    if (launch.timed || owed >= SETTLE_AT)
        return settle_and_launch(&launch);
    // A race here miscounts by less than SETTLE_AT, and an atomic addition would cost every launch.
    atomic_store_explicit(&launch.lane->owed, owed, memory_order_relaxed);
    return call_driver(call);
}
