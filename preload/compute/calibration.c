#include "compute/calibration.h"

#include "nvidia/cuda.h"
#include "os/minmax.h"
#include <stdatomic.h>

// Fetching the readings takes 2 ms on an H200.
#define FETCH_SELDOM SECOND
#define FETCH_WITH_PRIORITY (10 * SECOND) // a service must seldom lose those 2 ms
// Each reading names only one process, so it takes this long to believe that there is no other.
#define LOOK_BACK (3 * SECOND)
#define UNKNOWN_FADES SECOND
#define SCALE_WINDOW (3 * SECOND)
#define SCALE_PRIOR (20 * MILLISECOND) // keeps the scale near 1 while there is little to go by
#define MAX_PERIOD ((int64_t)(60 * SECOND))
// A launch keeps the GPU busy for less than this beyond what events measure.
#define MAX_LAUNCH_ERROR (4 * MICROSECOND)

enum {
    MAX_OVERLAP = 8, // how many streams are believed to run side by side
    FULLY_BUSY = 10000,
    NOTICEABLY_BUSY = 50,
    TOLERANCE = 100,  // in thousandths, between the readings and what the fences have published
    LEND_UP_TO = 900, // thousandths of the GPU, beside an unknown process
    NEVER_IDLE = 950,
    SWITCHING = 40, // thousandths of a shared GPU's busy time; two GEMM loops lose 30 to 50
};

uint64_t calibration_apply(const struct calibration *calibration, uint64_t cost,
                           uint64_t launches) {
    uint64_t scale = calibration->scale;
    return cost * (scale ? min(scale, WHOLE) : WHOLE) / WHOLE +
           launches * min(calibration->extra, MAX_LAUNCH_ERROR);
}

void calibration_interrupt(struct calibration *calibration) {
    calibration->last_reading = 0;
    calibration->scale = 0;
    calibration->extra = 0;
    calibration->recent_busy = 0;
    calibration->recent_cost = 0;
    calibration->recent_launches = 0;
    calibration->recent_neighbours = 0;
}

void calibration_note_launches(struct calibration *calibration, uint64_t count, uintptr_t stream) {
    static _Thread_local char this_thread __attribute__((tls_model("initial-exec")));
    uint64_t name = stream == PER_THREAD_STREAM ? (uintptr_t)&this_thread : stream;
    calibration->launches += count;
    calibration->streams |= (uint64_t)1 << mix(0, name) % 64;
}

bool calibration_claim(struct gpu_ledger *ledger, struct terms terms, bool is_waiting,
                       uint64_t now) {
    struct calibration *calibration = &ledger->calibration;
    uint64_t interval = terms.priority ? FETCH_WITH_PRIORITY : FETCH_SELDOM;
    bool is_in_doubt =
        terms.lend || calibration->unknown != 0 || (int64_t)calibration->uncharged > 0;
    if (is_waiting || (is_in_doubt && !terms.priority))
        interval = READING_PERIOD;
    uint64_t last = calibration->claimed_at;
    bool is_due = last == 0 || now >= last + interval || last > now + SECOND;
    return is_due && atomic_compare_exchange_strong(&calibration->claimed_at, &last, now);
}

// What has happened since the last update.
struct period {
    uint64_t length, busy; // by the readings
    // The rest is by our clock, which is up to one reading ahead of them.
    uint64_t elapsed;
    uint64_t own_in_flight, in_flight; // the second is that of all fences
    uint64_t cost, launches, streams;
    uint64_t neighbours; // what they have been charged
    int64_t charged;
};

static int64_t growth(uint64_t value, word *mark) {
    return clamp((int64_t)(value - atomic_exchange(mark, value)), -MAX_PERIOD, MAX_PERIOD);
}

static uint64_t at_least_zero(int64_t value) {
    return value < 0 ? 0 : (uint64_t)value;
}

// The builtin would call libgcc, which the library does not link.
static uint64_t count_bits(uint64_t bits) {
    uint64_t count = 0;
    for (; bits != 0; bits >>= 1)
        count += bits & 1;
    return count;
}

// Returns the cost of the work that the new readings cover. The latest of them is half a period old
// on average, so the cost of that time is kept for the next update.
static uint64_t take_cost(struct calibration *calibration, uint64_t elapsed) {
    int64_t done = clamp((int64_t)atomic_exchange(&calibration->cost, 0), -MAX_PERIOD, MAX_PERIOD);
    uint64_t rate = WHOLE * at_least_zero(done) / max(elapsed, READING_PERIOD);
    uint64_t unread = READING_PERIOD / 2 * rate / WHOLE;
    uint64_t unread_before = min(atomic_exchange(&calibration->unread, unread), MAX_PERIOD);
    int64_t cost = done + (int64_t)unread_before - (int64_t)unread;
    if (cost < 0) // Corrections have exceeded the new work, so the rest is set against later work.
        calibration->cost += (uint64_t)cost;
    return at_least_zero(cost);
}

static struct period end_period(struct calibration *calibration, const struct known_work *known,
                                uint64_t now) {
    uint64_t elapsed = at_least_zero(growth(now, &calibration->updated_at)) + 1;
    int64_t in_flight =
        growth(known->own.in_flight + known->neighbours.in_flight, &calibration->in_flight_mark);
    // A sum over other neighbours than before says nothing, so no busy time is taken as unknown.
    uint64_t members = known->neighbours.members;
    if (atomic_exchange(&calibration->members_mark, members) != members || in_flight < 0)
        in_flight = MAX_PERIOD;
    return (struct period){
        .elapsed = elapsed,
        .own_in_flight =
            at_least_zero(growth(known->own.in_flight, &calibration->own_in_flight_mark)),
        .in_flight = (uint64_t)in_flight,
        .cost = take_cost(calibration, elapsed),
        .launches = atomic_exchange(&calibration->launches, 0),
        .streams = count_bits(atomic_exchange(&calibration->streams, 0)),
        .neighbours =
            at_least_zero(growth(known->neighbours.charged, &calibration->neighbours_mark)),
        .charged = growth(known->own.charged, &calibration->charged_mark),
    };
}

static void add_readings(struct period *period, const struct reading *readings, unsigned count,
                         uint64_t since) {
    for (const struct reading *r = readings + 1; r < readings + count; r++) {
        uint64_t length = r->time > since ? min(r->time - r[-1].time, SECOND) : 0;
        period->length += length;
        period->busy += length * min(r->busy, FULLY_BUSY) / FULLY_BUSY;
    }
}

// Reports whether a reading of the last `span` names a process that is not ours. Drivers before 570
// give the host's PIDs, so names count only once one of ours has been seen.
static bool names_another(struct calibration *calibration, const struct reading *readings,
                          unsigned count, uint64_t span) {
    bool another = false;
    for (const struct reading *r = readings; r < readings + count; r++) {
        if (r->ours)
            calibration->names_us = true;
        else if (r->busy >= NOTICEABLY_BUSY && r->time + span > readings[count - 1].time)
            another = true;
    }
    return another && calibration->names_us;
}

static void add_to_sums(struct calibration *calibration, struct period period, bool afresh) {
    uint64_t kept = afresh ? 0 : WHOLE * SCALE_WINDOW / (SCALE_WINDOW + period.length);
    // The readings cover up to a period more or less than the cost does, so they are scaled to it.
    uint64_t span = min(period.elapsed, period.length + READING_PERIOD);
    uint64_t busy = span * (WHOLE * period.busy / period.length) / WHOLE;
    calibration->recent_busy = calibration->recent_busy * kept / WHOLE + busy;
    calibration->recent_cost = calibration->recent_cost * kept / WHOLE + period.cost;
    calibration->recent_launches = calibration->recent_launches * kept / WHOLE + period.launches;
    calibration->recent_neighbours =
        calibration->recent_neighbours * kept / WHOLE + min(period.neighbours, busy);
}

static bool can_busy_time_be_ours(const struct calibration *calibration) {
    return calibration->recent_busy <= calibration->recent_cost * (WHOLE + TOLERANCE) / WHOLE +
                                           calibration->recent_launches * MAX_LAUNCH_ERROR +
                                           SCALE_PRIOR;
}

// This corrects what timing single launches misses, and no more. The microseconds around a kernel
// are added to each launch, and so come to nothing if larger kernels follow. Overlap between
// streams scales the estimates down. In company our part of the busy time is what the neighbours
// have not been charged for. That is rough, so it is used for overlap alone.
static void update_corrections(struct calibration *calibration, bool is_alone, uint64_t streams) {
    uint64_t cost = calibration->recent_cost;
    uint64_t ours = calibration->recent_busy;
    uint64_t launches = calibration->recent_launches;
    uint64_t error = launches * MAX_LAUNCH_ERROR;
    if (!is_alone) {
        ours = subtract_or_zero(ours * (WHOLE - SWITCHING) / WHOLE, calibration->recent_neighbours);
        error = 0;
    }
    ours = min(max(ours, subtract_or_zero(cost / max(streams, 1), error)), cost + error);
    uint64_t scale = WHOLE * (min(ours, cost) + SCALE_PRIOR) / (cost + SCALE_PRIOR);
    calibration->scale = max(scale, WHOLE / MAX_OVERLAP);
    calibration->extra = subtract_or_zero(ours, cost) / max(launches, 1);
}

// Settles what estimates miss altogether, such as the work of a process that ends before its
// timings come in. The charges run ahead of the readings by the recent usage and the backlog,
// and fall behind them until a first timing comes in, so such differences are left standing.
static int64_t settle(struct calibration *calibration, struct period period,
                      const struct activity_summary *own) {
    int64_t before = clamp((int64_t)calibration->uncharged, -MAX_PERIOD, MAX_PERIOD);
    int64_t uncharged = before + (int64_t)period.busy - period.charged;
    int64_t left =
        clamp(uncharged, -(int64_t)(2 * own->usage + own->backlog), (int64_t)READING_PERIOD);
    calibration->uncharged = (uint64_t)left;
    calibration->charged_mark += (uint64_t)(uncharged - left);
    return uncharged - left;
}

// The GPU's busy time while no known process was in flight shows how often an unknown one has work.
// If there was hardly any such time, the last answer stands while the readings name such a process,
// and fades otherwise. A fence that has been idle starts anew.
static void update_unknown(struct calibration *calibration, struct period period, bool is_named) {
    uint64_t known = min(WHOLE * period.in_flight / period.elapsed, WHOLE);
    uint64_t excess = subtract_or_zero(WHOLE * period.busy / period.length, known);
    uint64_t unknown = min(calibration->unknown, WHOLE);
    if (period.elapsed > FETCH_SELDOM * 3 / 2)
        unknown = 0;
    else if (WHOLE - known > TOLERANCE)
        unknown = excess > TOLERANCE ? WHOLE * excess / (WHOLE - known) : 0;
    else if (!is_named)
        unknown = unknown * UNKNOWN_FADES / (UNKNOWN_FADES + period.length);
    calibration->unknown = unknown > TOLERANCE ? unknown : 0;
}

// An unknown process cannot ask for its time back. So beside one a borrower takes half of what is
// idle at each reading, and gives all of it back when the GPU is full.
static uint64_t next_loan(uint64_t loan, uint64_t busy) {
    return busy >= NEVER_IDLE ? 0 : min(loan + subtract_or_zero(LEND_UP_TO, busy) / 2, WHOLE);
}

// The fence had work nearly all the time and got less than its floor, and the GPU was busier than
// all fences together account for.
static bool is_crowded_out(struct period period, uint64_t entitled) {
    uint64_t got = WHOLE * at_least_zero(period.charged) / period.elapsed;
    uint64_t explained = got + WHOLE * period.neighbours / period.elapsed;
    return WHOLE * period.own_in_flight / period.elapsed > WHOLE - TOLERANCE &&
           got < min(entitled, WHOLE) * (WHOLE - TOLERANCE) / WHOLE &&
           WHOLE * period.busy / period.length > explained + 2 * TOLERANCE;
}

// When a share begins on a busy GPU, the next reading holds an unknown amount of work from before
// it. Reports whether this period has that reading, and so says nothing about the estimates.
static bool note_start(struct calibration *calibration, bool is_first, uint64_t busy) {
    if (is_first)
        calibration->uncharged = 0; // This leaves room for that work to stay uncharged.
    return atomic_exchange(&calibration->began_busy, is_first && busy > TOLERANCE);
}

static void set_blindness(struct pace *pace, enum blindness which, bool is_blind) {
    if (is_blind)
        pace->blind |= which;
    else
        pace->blind &= ~(uint64_t)which;
}

int64_t calibration_update(struct gpu_ledger *ledger, const struct reading *readings,
                           unsigned count, const struct known_work *known, uint64_t now) {
    struct calibration *calibration = &ledger->calibration;
    set_blindness(&ledger->pace, BLIND_UNSAMPLED, count == 0);
    if (count == 0) {
        ledger->sharing.loan = 0;
        calibration->scale = 0;
        calibration->extra = 0;
        calibration->unknown = 0;
        return 0;
    }
    uint64_t since = atomic_exchange(&calibration->last_reading, readings[count - 1].time);
    if (since == readings[count - 1].time)
        return 0;
    struct period period = end_period(calibration, known, now);
    add_readings(&period, readings, count, since);
    uint64_t busy = min(readings[count - 1].busy, FULLY_BUSY) * WHOLE / FULLY_BUSY;
    bool has_earlier_work = note_start(calibration, since == 0, busy);

    uint64_t quiet_for = subtract_or_zero(now, known->neighbours.work_until + 2 * READING_PERIOD);
    bool has_neighbour = quiet_for < period.length;
    if (!has_neighbour) // Any charges are then those of a fence in another time namespace.
        period.neighbours = 0;
    uint64_t look_back = min(quiet_for, max(LOOK_BACK, period.length));
    bool has_unknown = names_another(calibration, readings, count, look_back);
    bool is_shared = has_neighbour || has_unknown;
    bool is_whole = since >= readings[0].time && period.length > 0; // or else readings were lost
    bool is_comparable = is_whole && !has_earlier_work;
    if (is_comparable) {
        add_to_sums(calibration, period,
                    atomic_exchange(&calibration->was_shared, is_shared) != is_shared);
        bool must_infer = !calibration->names_us && !has_neighbour;
        if (must_infer)
            has_unknown = !can_busy_time_be_ours(calibration);
        set_blindness(&ledger->pace, BLIND_UNNAMED, must_infer && has_unknown);
        update_corrections(calibration, !has_neighbour && !has_unknown, period.streams);
    }
    ledger->sharing.loan = has_unknown ? next_loan(ledger->sharing.loan, busy) : WHOLE;
    if (!has_neighbour && !has_unknown) {
        calibration->unknown = 0;
        return is_comparable ? settle(calibration, period, &known->own) : 0;
    }
    calibration->uncharged = 0;
    if (!is_whole) {
        calibration->unknown = 0;
    } else {
        update_unknown(calibration, period, has_unknown);
        if (is_crowded_out(period, ledger->sharing.entitled))
            ledger->sharing.crowded_at = now;
    }
    return 0;
}
