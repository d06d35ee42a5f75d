#include "compute/fairness.h"

#include "os/minmax.h"

// A fence's level is its usage in thousandths of what it is entitled to. The figures below are from
// `make shares` on an H100, unless they name the simulator.
enum {
    // No neighbour's claim of being behind holds a fence below this level. Switching between
    // processes takes 5 to 10% of a full GPU, so each fence can reach it. It is the least that
    // leaves any share nine tenths of itself, less one point.
    FLOOR = 890,
    // A fence starts to yield this far above its floor and a neighbour, and stops as far below
    // either. With 60, six of ten mixes missed their target, and with 30 four. With no margin at
    // the floor, a fence launched there in such small amounts that switching took 16% of the
    // simulator's GPU.
    MARGIN = 30,
    // Usage jumps at a launch, so a part of the launch counts beforehand, up to this level.
    MAX_ADVANCE = 300,
    // Fences with no share are entitled to this part of what is left, and so bear the switching. A
    // share of 70 then got 68 beside four of their processes.
    UNSHARED_PART = 800,
    MIN_ENTITLEMENT = 10, // even a fence that is left nothing makes some progress
    MAX_QUEUE_PARTS = 4,
    // Beside a service whose requests are long, the queue may be this part of one.
    PART_OF_REQUEST = 40,
    // A model with gaps between its kernels needs the GPU for longer than its GPU time: fine-tuning
    // keeps it 74% busy. We wait through the gaps of one that is behind until we have yielded for
    // this part of the time that it is entitled to.
    GAP_ALLOWANCE = 1400,
};

// Queued work cannot be taken back, so it is bounded. The first bound holds beside any neighbour,
// and makes a process show signs of life within MAX_SILENCE. With 15 and 50 ms, ResNet-50 got 44.3
// and 45.6 of a share of 50, and two neighbours the rest. The second holds in the pauses of a
// neighbour that is behind; 6 ms gave the same shares.
#define LONG_QUEUE (25 * MILLISECOND)
#define SHORT_QUEUE (2 * MILLISECOND)
// Beside a priority, 200, 400 and 800 us gave an encoder 1.2, 1.5 and 2.1 times its p99 alone. On
// an H200, 300 us gave the batch job less than a point more than 200 did.
#define PRIORITY_QUEUE (200 * MICROSECOND)
// A request that was waiting behind another is launched this soon after that one's work ends. On an
// H200, waiting for it took an encoder's p95 from 2.4 to 2.1 ms.
#define NEXT_REQUEST (300 * MICROSECOND)

#define PAUSE (20 * MILLISECOND)     // a neighbour that has been idle for less is only pausing
#define PRIORITY_IDLE (10 * SECOND)  // after this, a service is no longer kept a short queue for
#define SAVED_YIELD SECOND           // how long a neighbour can save up its right to be yielded to
#define MAX_LINGER (5 * MILLISECOND) // with MAX_SILENCE, this stays under 100 ms
// A neighbour's launch may run for longer than it said, so we wait this much more for each
// thousandth by which it stays behind. On the simulator, a graph of varying cost with a share of 70
// got 56 without that.
#define LINGER_FOR_LEAD (20 * MICROSECOND)
#define LOOK_AGAIN TIME_SLICE
#define TURN (10 * TIME_SLICE) // two fences have work for a fiftieth of this at each change

// These count only the fences that are at work.
struct totals {
    uint64_t shares;
    unsigned unshared;
};

static struct totals add_up(const struct neighbours *neighbours, struct terms own) {
    struct totals totals = {.shares = own.share, .unshared = own.share == 0};
    for (unsigned i = 0; i < neighbours->count; i++) {
        const struct neighbour *neighbour = &neighbours->list[i];
        if (neighbour->activity.recent > 0) {
            totals.shares += neighbour->terms.share;
            totals.unshared += neighbour->terms.share == 0;
        }
    }
    return totals;
}

static uint64_t entitlement(uint64_t share, struct totals totals) {
    if (share != 0)
        return max(share * WHOLE / max(totals.shares, WHOLE), 1);
    uint64_t left = subtract_or_zero(WHOLE, totals.shares) * UNSHARED_PART / WHOLE;
    return max(left / max(totals.unshared, 1), MIN_ENTITLEMENT);
}

static uint64_t level(uint64_t usage, uint64_t entitled) {
    return usage * WHOLE / (USAGE_WINDOW / WHOLE * entitled);
}

static void yield(struct verdict *verdict, const struct neighbour *neighbour, uint64_t work_until,
                  uint64_t now) {
    uint64_t until = min(work_until, now + LOOK_AGAIN);
    if (until > max(verdict->yield_until, now)) {
        verdict->yield_until = until;
        verdict->yield_to = neighbour->id;
    }
}

// We count the time that we yield, so a neighbour cannot claim more than `due` thousandths of the
// time in this way, whatever it writes.
static void yield_within(struct verdict *verdict, struct neighbour *neighbour, uint64_t due,
                         uint64_t work_until, uint64_t now) {
    uint64_t until = min(work_until, now + LOOK_AGAIN);
    struct history *history = &neighbour->history;
    if (history->paid_until > now) {
        until = min(until, history->yielded_until);
    } else if (until > max(history->yielded_until, now)) {
        uint64_t more = until - max(history->yielded_until, now);
        history->paid_until =
            max(history->paid_until, subtract_or_zero(now, SAVED_YIELD)) + more * WHOLE / due;
        history->yielded_until = until;
    }
    yield(verdict, neighbour, until, now);
}

static bool is_ahead(const struct neighbour *neighbour, struct standing own, uint64_t mine,
                     uint64_t theirs) {
    bool is_borrowing = own.terms.share != 0 && own.terms.lend && mine > WHOLE;
    if (neighbour->terms.share == 0 && !is_borrowing)
        return false;
    uint64_t threshold = max(theirs, FLOOR);
    return mine > (own.is_yielding ? threshold - MARGIN : threshold + MARGIN);
}

// A short queue costs throughput, so a fence keeps one only past its floor.
static void yield_to_priority(struct verdict *verdict, struct neighbour *service,
                              bool is_past_floor, uint64_t entitled, uint64_t now) {
    uint64_t until = max(service->activity.work_until + NEXT_REQUEST,
                         service->activity.seen_at + PRIORITY_LINGER);
    struct history *history = &service->history;
    if (until > now) {
        if (now > history->request_ended + PRIORITY_LINGER) {
            uint64_t length = min(history->request_ended - history->request_began, SECOND);
            history->usual_request = (3 * history->usual_request + length) / 4;
            history->request_began = now;
        }
        history->request_ended = until;
    }
    if (is_past_floor && until + PRIORITY_IDLE > now) {
        uint64_t bound = max(PRIORITY_QUEUE, history->usual_request * PART_OF_REQUEST / WHOLE);
        verdict->max_queue = min(verdict->max_queue, bound);
        verdict->is_beside_service = true;
    }
    yield_within(verdict, service, entitled, until, now);
}

// A neighbour that waits for its work cannot say that what others launch meanwhile delays it. Each
// process delays it by as long as it runs itself, at most.
static void follow_delay(struct neighbour *neighbour, uint64_t all_charged, unsigned processes,
                         uint64_t now) {
    const struct activity_summary *activity = &neighbour->activity;
    struct history *history = &neighbour->history;
    uint64_t others_charged = all_charged - activity->charged;
    uint64_t duration = subtract_or_zero(activity->work_until, activity->seen_at);
    if (activity->seen_at != history->seen_at) {
        history->delay = 0;
    } else if (history->looked_at < activity->work_until + history->delay) {
        int64_t launched = (int64_t)(others_charged - history->others_charged);
        int64_t delay =
            (int64_t)history->delay + clamp(launched, -(int64_t)SECOND, (int64_t)SECOND);
        uint64_t most = min(duration * processes, subtract_or_zero(MAX_SILENCE, duration));
        history->delay = (uint64_t)clamp(delay, 0, (int64_t)most);
    }
    history->seen_at = activity->seen_at;
    history->others_charged = others_charged;
    history->looked_at = now;
}

static void consider(struct verdict *verdict, struct neighbour *neighbour, struct standing own,
                     uint64_t mine, uint64_t entitled, uint64_t now) {
    if (neighbour->terms.priority && !own.terms.priority) {
        yield_to_priority(verdict, neighbour, own.terms.share == 0 || mine > FLOOR, entitled, now);
        return;
    }
    uint64_t work_until = neighbour->activity.work_until + neighbour->history.delay;
    uint64_t theirs = level(neighbour->activity.usage, entitled);
    if (work_until + PAUSE < now || !is_ahead(neighbour, own, mine, theirs))
        return;
    verdict->max_queue = min(verdict->max_queue, SHORT_QUEUE / min(own.busy + 1, MAX_QUEUE_PARTS));
    yield(verdict, neighbour, work_until, now);
    // One that is short of its share is also waited for between its launches. One that reaches its
    // share is not, so that lent time keeps the GPU full.
    uint64_t lead = subtract_or_zero(mine, theirs + 2 * MARGIN);
    uint64_t linger = min(max(LINGER, own.cost / 4) + lead * LINGER_FOR_LEAD, MAX_LINGER);
    if (theirs < WHOLE && now - neighbour->activity.capped_at > USAGE_WINDOW)
        yield_within(verdict, neighbour, entitled * GAP_ALLOWANCE / WHOLE, work_until + linger,
                     now);
}

// Every process works out the same order for each turn. A fence is first about as often as its part
// of the entitlements says.
static uint64_t rank(uint64_t id, uint64_t entitled, uint64_t now) {
    return mix(mix(mix(0, id), now / TURN), 0) / entitled;
}

// A request waits for the queued work of every process. So fences that keep their short queues full
// take turns, which costs them little: any one of them can keep the GPU busy.
static void take_turns(struct verdict *verdict, struct neighbours *neighbours, uint64_t id,
                       struct totals totals, uint64_t now) {
    uint64_t mine = rank(id, verdict->entitled, now);
    uint64_t turn_ends = (now / TURN + 1) * TURN;
    for (unsigned i = 0; i < neighbours->count; i++) {
        struct neighbour *neighbour = &neighbours->list[i];
        uint64_t until = min(neighbour->activity.turn_until, turn_ends);
        if (until > now &&
            rank(neighbour->id, entitlement(neighbour->terms.share, totals), now) < mine)
            yield(verdict, neighbour, until, now);
    }
}

struct verdict fairness_decide(struct neighbours *neighbours, struct standing own, uint64_t now) {
    struct totals totals = add_up(neighbours, own.terms);
    struct verdict verdict = {
        .entitled = entitlement(own.terms.share, totals),
        .max_queue = NO_QUEUE_LIMIT,
    };
    if (own.terms.audit)
        return verdict;
    if (neighbours->count > 0 || own.terms.lend)
        verdict.max_queue = LONG_QUEUE;

    uint64_t advance = min(level(min(own.cost, SECOND), verdict.entitled) * 3 / 8, MAX_ADVANCE);
    uint64_t mine = level(own.usage, verdict.entitled) + advance;
    for (unsigned i = 0; i < neighbours->count; i++) {
        struct neighbour *neighbour = &neighbours->list[i];
        follow_delay(neighbour, neighbours->totals.charged + own.charged, own.recent, now);
        if (neighbour->activity.work_until != 0)
            consider(&verdict, neighbour, own, mine, entitlement(neighbour->terms.share, totals),
                     now);
    }
    if (verdict.is_beside_service && own.wants_turns)
        take_turns(&verdict, neighbours, own.id, totals, now);
    return verdict;
}
