#include "compute/timing.h"

#include "os/minmax.h"
#include <stdatomic.h>

#define GET(field) atomic_load_explicit(&history->field, memory_order_relaxed)
#define SET(field, value) atomic_store_explicit(&history->field, value, memory_order_relaxed)

#define LONGEST_SLICE (2 * TIME_SLICE) // that another driver or setting is allowed for
#define MAX_UNEXPLAINED (3 * (TIME_SLICE + 2 * SWITCH)) // three turns, as with MAX_SURPLUS

enum {
    MAX_DOUBTED = 3,
    // Queued work is interrupted once in a time slice. A kind may seem to be so twice as often, and
    // three times more, before its launches are taken to differ in length. Without this limit, a
    // graph of 0.1 to 6 ms was charged its shortest time for 34 launches in a row on an H200.
    MAX_SURPLUS = 3 * WHOLE,
    NEGLIGIBLE_CONTENTION = 30,
    CLEAR_CONTENTION = 500, // less can come of waiting for the first time slice
};

void timing_forget(struct timing_history *history) {
    SET(clean, 0);
    SET(early_us, 0);
    SET(unexplained_us, 0);
    SET(surplus, 0);
}

static void learn_clean(struct timing_history *history, uint64_t elapsed, bool is_cold) {
    uint64_t clean = GET(clean);
    SET(doubted, 0);
    if (clean == 0 || is_cold) {
        SET(clean, clean ? min(clean, elapsed) : elapsed);
        SET(spread, 0);
        return;
    }
    SET(spread, blend(GET(spread), max(clean, elapsed) - min(clean, elapsed)));
    SET(clean, blend(clean, elapsed));
}

static bool is_steady(const struct timing_history *history) {
    uint64_t clean = GET(clean);
    uint64_t spread = GET(spread);
    // A wide spread may be that of a kind whose longer runs are never clean.
    return clean != 0 && (spread <= clean / 8 || clean + 4 * spread < TIME_SLICE * 3 / 4);
}

// One other process is always allowed for, because it takes the readings a while to show an unknown
// one.
static uint64_t longest_timing(uint64_t own, struct timing timing) {
    uint64_t longest_wait = max(timing.processes, 1) * (LONGEST_SLICE + SWITCH) + SWITCH;
    return own + (own / TIME_SLICE + 1) * longest_wait;
}

// Reports whether a timing could be that of a steady kind's usual work, plus other processes'
// turns. On an H200 no turn added less than 380 us, nor less than 660 us beside processes that use
// their slices. Launches of one kind of ResNet-50's differed by up to 390 us.
static bool seems_interrupted(const struct timing_history *history, struct timing timing) {
    uint64_t clean = GET(clean);
    // A long kind's clean timings may be from the time before an unknown process was noticed.
    if (clean > TIME_SLICE && (timing.has_unknown || timing.contention < NEGLIGIBLE_CONTENTION))
        return false;
    uint64_t least = SWITCH + max(4 * GET(spread), timing.briefest_turn / 4);
    return is_steady(history) && timing.elapsed > clean + least &&
           timing.elapsed < longest_timing(clean, timing);
}

// Counts a queued launch, and reports whether its kind seems interrupted no more often than it can
// be.
static bool is_rate_plausible(struct timing_history *history, bool is_interrupted) {
    uint64_t expected = 2 * WHOLE * GET(clean) / TIME_SLICE;
    uint64_t surplus = subtract_or_zero(GET(surplus) + (is_interrupted ? WHOLE : 0), expected);
    SET(surplus, (uint16_t)min(surplus, 2 * MAX_SURPLUS));
    return surplus <= MAX_SURPLUS;
}

// Counts a launch, and reports whether the others have been in flight for as long as its kind seems
// to have been interrupted. Without this limit, a graph of 0.15 ms that took 3 ms one time in five
// got 88% of a simulated GPU for a share of 20%, beside a neighbour that was nearly idle.
static bool is_length_plausible(struct timing_history *history, struct timing timing,
                                bool is_interrupted) {
    if (timing.contention >= CLEAR_CONTENTION)
        return true;
    uint64_t excess = is_interrupted ? timing.elapsed - GET(clean) : 0;
    // Twice the others' time is allowed for, since short kernels are interrupted only by chance.
    uint64_t allowed = max(2 * timing.contention, NEGLIGIBLE_CONTENTION);
    uint64_t explained = (timing.elapsed - excess) * allowed / WHOLE;
    // A neighbour whose turns are brief can have one before it has published the work.
    if (timing.processes > 0 && timing.briefest_turn < TIME_SLICE / 2)
        explained += min(excess, timing.briefest_turn + 2 * SWITCH);
    uint64_t unexplained = subtract_or_zero(GET(unexplained_us) * MICROSECOND + excess, explained);
    SET(unexplained_us, (uint16_t)(min(unexplained, 2 * MAX_UNEXPLAINED) / MICROSECOND));
    return unexplained <= MAX_UNEXPLAINED;
}

// A timing that seems clean is put down to an interruption only a few times in a row. Otherwise the
// work itself has changed.
static bool may_doubt(struct timing_history *history) {
    if (GET(doubted) >= MAX_DOUBTED)
        return false;
    SET(doubted, (uint16_t)(GET(doubted) + 1));
    return true;
}

// Returns how long it takes the other processes that are in flight to have one turn each.
static uint64_t turns_of_others(struct timing timing) {
    uint64_t switches = timing.contention + min(timing.contention, WHOLE);
    return (timing.contention * TIME_SLICE + switches * SWITCH) / WHOLE;
}

// The driver takes processes in turn. After each of our slices, each other process that is in
// flight has one, so the elapsed time says how many such rounds it holds.
static uint64_t without_others(struct timing timing) {
    uint64_t others = turns_of_others(timing);
    uint64_t round = TIME_SLICE + others;
    uint64_t rounds = max((timing.elapsed + round / 2) / round, 1);
    // Where in a round the launch began and ended accounts for less than a slice.
    uint64_t equal_part = timing.elapsed * (TIME_SLICE / MICROSECOND) / (round / MICROSECOND);
    uint64_t leeway = TIME_SLICE * others / round;
    uint64_t own = subtract_or_zero(timing.elapsed, rounds * others);
    uint64_t least = max(subtract_or_zero(equal_part, leeway), equal_part / 2);
    return min(max(own, least), equal_part + leeway);
}

// The event before the launch that follows a blocking copy passes at once, and the launch then
// waits for the others' turns: on an H200, one of 12 us took 1.6 to 4.4 ms. That wait is only known
// on average, so one that was shorter counts against the next.
static uint64_t without_first_wait(struct timing_history *history, struct timing timing) {
    uint64_t wait = turns_of_others(timing) + GET(early_us) * MICROSECOND;
    uint64_t early = min(subtract_or_zero(wait, timing.elapsed), LONGEST_SLICE);
    SET(early_us, (uint16_t)(early / MICROSECOND));
    // A launch that needs more than one time slice would have waited for a second round.
    return min(subtract_or_zero(timing.elapsed, wait), TIME_SLICE);
}

static bool is_clean(struct timing timing) {
    uint64_t longest_without_a_turn = timing.was_queued ? TIME_SLICE : 2 * SWITCH;
    return timing.elapsed <= longest_without_a_turn ||
           (timing.contention < NEGLIGIBLE_CONTENTION && !timing.may_have_company);
}

// Returns the own time in a timing that others had a part in, where no usual time explains it.
static uint64_t estimate(struct timing_history *history, struct timing timing) {
    // The others had work, yet this took no longer than a clean timing. So that one was not clean.
    bool is_contended = timing.contention >= CLEAR_CONTENTION;
    if (is_contended && timing.elapsed > TIME_SLICE && timing.elapsed < GET(clean) + GET(clean) / 8)
        SET(clean, 0);
    uint64_t clean = GET(clean);
    bool is_trusted = !timing.has_unknown || clean < 2 * TIME_SLICE;
    if (is_trusted && timing.elapsed > clean - clean / 8 && timing.elapsed < clean + clean / 8)
        return timing.elapsed;
    // The rounds of a longer launch allow for the first wait.
    bool is_short = timing.elapsed <= turns_of_others(timing) + LONGEST_SLICE;
    if (is_contended && !timing.was_queued && is_short)
        return without_first_wait(history, timing);
    return timing.elapsed <= TIME_SLICE ? timing.elapsed : without_others(timing);
}

uint64_t timing_own_time(struct timing_history *history, struct timing timing, bool is_cold) {
    bool is_interrupted = seems_interrupted(history, timing);
    bool is_plausible = !timing.was_queued || is_rate_plausible(history, is_interrupted);
    is_plausible &= is_length_plausible(history, timing, is_interrupted);
    bool seems_clean = is_clean(timing) || timing.contention < NEGLIGIBLE_CONTENTION;
    if (is_interrupted && is_plausible && (!seems_clean || may_doubt(history)))
        return GET(clean);
    if (is_clean(timing))
        learn_clean(history, timing.elapsed, is_cold);
    return seems_clean ? timing.elapsed : estimate(history, timing);
}
