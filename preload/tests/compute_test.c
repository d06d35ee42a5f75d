// The controller's arithmetic. e2e/tests/pacing_test.go and floors_test.go run it whole, on a
// virtual clock.
#include "compute/cap.h"
#include "compute/cost.h"
#include "compute/fairness.h"
#include "harness.h"
#include <pthread.h>

#define START (100 * SECOND)

static const struct terms quarter = {.share = 250};
static struct costs costs;

static void pay(struct terms terms, uint64_t gpu_time) {
    cap_pay(&ledger->gpus[0], terms, (int64_t)gpu_time, START, START);
}

static uint64_t paid_until(struct terms terms) {
    return cap_paid_until(&ledger->gpus[0], terms, START);
}

static void save_up(void) {
    cap_pay(&ledger->gpus[0], quarter, 0, START - 10 * SECOND, START - 10 * SECOND);
}

TEST(a_new_fence_has_next_to_nothing_saved_up) {
    pay(quarter, 5 * MILLISECOND);
    CHECK_EQUAL(paid_until(quarter), START);
}

TEST(a_share_is_saved_up_for_half_a_second_and_no_longer) {
    save_up();
    pay(quarter, 125 * MILLISECOND);
    CHECK_EQUAL(paid_until(quarter), START);
    pay(quarter, 25 * MILLISECOND);
    CHECK_EQUAL(paid_until(quarter), START + 100 * MILLISECOND);
}

TEST(debt_follows_a_change_of_share) {
    save_up();
    pay(quarter, 150 * MILLISECOND);
    CHECK_EQUAL(paid_until((struct terms){.share = 500}), START + 50 * MILLISECOND);
    CHECK_EQUAL(paid_until((struct terms){.share = 50}), START + 500 * MILLISECOND);
    CHECK_EQUAL(paid_until((struct terms){.share = WHOLE}), START);
}

TEST(a_loan_counts_only_under_lend) {
    ledger->gpus[0].sharing.loan = WHOLE;
    pay(quarter, SECOND);
    CHECK(paid_until(quarter) > START);
    CHECK_EQUAL(paid_until((struct terms){.share = 250, .lend = true}), START);
}

TEST(the_gpu_time_that_the_host_reads_never_falls) {
    cap_count(&ledger->gpus[0], 50);
    cap_count(&ledger->gpus[0], -20);
    CHECK_EQUAL(ledger->gpus[0].pace.gpu_time, 50);
    cap_count(&ledger->gpus[0], 30);
    CHECK_EQUAL(ledger->gpus[0].pace.gpu_time, 60);
}

static uint64_t learn_alone(struct cost *cost, uint64_t elapsed) {
    struct timing timing = {.elapsed = elapsed, .was_queued = true, .briefest_turn = TIME_SLICE};
    return cost_learn(cost, timing);
}

static struct cost *cost_of(uint64_t elapsed) {
    struct cost *cost = costs_find(&costs, elapsed);
    for (int i = 0; i < 100; i++)
        learn_alone(cost, elapsed);
    return cost;
}

TEST(one_interruption_does_not_move_a_cost_and_a_lasting_change_does) {
    struct cost *cost = cost_of(10 * MICROSECOND);
    CHECK_EQUAL(learn_alone(cost, 2300 * MICROSECOND), 10 * MICROSECOND);
    CHECK_EQUAL(cost->mean, 10 * MICROSECOND);
    for (int i = 0; i < 100; i++)
        learn_alone(cost, MILLISECOND);
    CHECK(cost->mean > 990 * MICROSECOND);
}

TEST(one_long_timing_does_not_shorten_a_tiny_kinds_interval) {
    struct cost *cost = cost_of(3 * MICROSECOND);
    cost_schedule(cost, 0, START);
    int64_t usual = cost->until_timed;
    learn_alone(cost, 12 * MICROSECOND);
    cost_schedule(cost, 0, START);
    CHECK(cost->until_timed == usual);
}

TEST(a_kind_is_stale_half_a_second_after_it_was_timed_whatever_the_clock_reads) {
    struct cost *cost = cost_of(3 * MICROSECOND);
    for (uint64_t now = START; now < START + 3600 * SECOND; now += 100 * MILLISECOND) {
        cost_schedule(cost, 0, now);
        CHECK(!cost_is_stale(cost, now + 450 * MILLISECOND));
        CHECK(cost_is_stale(cost, now + 550 * MILLISECOND));
    }
}

TEST(the_kinds_of_one_loop_are_checked_seldom_and_in_different_steps) {
    unsigned checks = 0;
    for (int step = 0; step < 128; step++) {
        unsigned before = checks;
        for (uint64_t kind = 1; kind <= 200; kind++) {
            struct cost *cost = costs_find(&costs, mix(0, kind));
            cost_note_launch(cost);
            checks += cost_is_up_for_check(cost);
        }
        CHECK(checks - before < 10);
    }
    CHECK_EQUAL(checks, 200);
}

TEST(a_cost_from_a_calm_card_outlasts_contention) {
    struct cost *cost = cost_of(5 * MILLISECOND);
    struct timing timing = {.elapsed = 11 * MILLISECOND, .contention = WHOLE, .processes = 1};
    for (int i = 0; i < 1000; i++)
        cost_learn(cost, timing);
    CHECK_EQUAL(cost->mean, 5 * MILLISECOND);
}

// An H200 took 4.55 ms for this graph beside a loop of matrix products, and 2.25 ms alone.
TEST(the_slices_of_others_are_taken_out_of_a_timing) {
    struct timing timing = {4550 * MICROSECOND, WHOLE, 1, .was_queued = true};
    uint64_t own = cost_learn(costs_find(&costs, 3), timing);
    CHECK(own > 2150 * MICROSECOND && own < 2350 * MICROSECOND);
}

TEST(the_first_wait_of_a_launch_to_an_idle_stream_is_taken_out_only_once) {
    uint64_t before = 0;
    for (uint64_t elapsed = MILLISECOND; elapsed < 6 * MILLISECOND; elapsed += 50 * MICROSECOND) {
        struct timing_history history = {0};
        uint64_t own = timing_own_time(&history, (struct timing){elapsed, WHOLE, 1}, false);
        CHECK(own >= before);
        before = own;
    }
}

// These are the times of a kind of ResNet-50's on an H200.
TEST(a_kind_that_is_often_a_little_longer_is_charged_for_it) {
    struct cost *cost = cost_of(26 * MICROSECOND);
    uint64_t charged = 0;
    for (int i = 0; i < 400; i++)
        charged += learn_alone(cost, (i % 4 == 0 ? 292 : 26) * MICROSECOND);
    CHECK(charged > 95 * (292 + 3 * 26) * MICROSECOND);
}

// One launch in ten is longer, which is as often as a neighbour could interrupt it.
TEST(beside_processes_that_use_their_slices_a_small_excess_is_the_launchs_own) {
    struct cost *cost = cost_of(143 * MICROSECOND);
    for (int i = 0; i < 400; i++) {
        struct timing timing = {
            .elapsed = (i % 10 == 0 ? 526 : 143) * MICROSECOND,
            .contention = WHOLE,
            .processes = 2,
            .was_queued = true,
            .briefest_turn = TIME_SLICE * 3 / 4,
        };
        CHECK_EQUAL(cost_learn(cost, timing), timing.elapsed);
    }
}

// An H200 gave these times, beside two others, for a graph that takes 2.3 ms on average.
TEST(a_varying_graph_is_not_taken_for_a_short_one_that_is_often_interrupted) {
    const uint64_t timings[] = {7035, 457, 5843, 138, 14172, 1178, 15331, 642};
    struct cost *cost = cost_of(147 * MICROSECOND);
    uint64_t charged = 0;
    for (unsigned i = 0; i < 40; i++) {
        struct timing timing = {timings[i % 8] * MICROSECOND, 1400, 2, .was_queued = true};
        charged += cost_learn(cost, timing);
    }
    CHECK(charged > 40 * 1900 * MICROSECOND && charged < 40 * 2700 * MICROSECOND);
}

TEST(a_brief_turn_of_a_neighbour_in_each_time_slice_is_not_charged) {
    struct cost *cost = cost_of(100 * MICROSECOND);
    for (int i = 0; i < 400; i++) {
        struct timing timing = {
            .elapsed = (i % 20 == 0 ? 480 : 100) * MICROSECOND,
            .contention = 200,
            .processes = 1,
            .was_queued = true,
            .briefest_turn = TIME_SLICE / 4,
        };
        CHECK_EQUAL(cost_learn(cost, timing), 100 * MICROSECOND);
    }
}

// An H200 gave these times for a kernel of 16 us that follows a blocking copy in fine-tuning.
TEST(the_turn_that_others_take_before_a_launch_to_an_idle_stream_is_not_charged) {
    const uint64_t timings[] = {1244, 2014, 1915, 2103, 2007, 1969, 828, 1942};
    struct cost *cost = costs_find(&costs, 5);
    for (unsigned i = 0; i < 40; i++)
        cost_learn(cost, (struct timing){timings[i % 8] * MICROSECOND, WHOLE, 1});
    CHECK(cost->mean < 50 * MICROSECOND);
}

TEST(a_first_wait_that_is_shorter_than_expected_makes_up_for_a_longer_one) {
    struct cost *cost = costs_find(&costs, 9);
    for (unsigned i = 0; i < 40; i++)
        cost_learn(cost, (struct timing){(i % 2 ? 3250 : 1250) * MICROSECOND, WHOLE, 1});
    CHECK(cost->mean < 50 * MICROSECOND);
}

// The neighbour was still waiting for its work at the first of these, and had published too little.
TEST(a_wait_for_a_neighbour_that_seemed_idle_does_not_become_the_usual_time) {
    struct cost *cost = costs_find(&costs, 7);
    cost_learn(cost, (struct timing){1600 * MICROSECOND, 0, 1, .may_have_company = true});
    for (unsigned i = 0; i < 40; i++)
        cost_learn(cost, (struct timing){2200 * MICROSECOND, WHOLE, 1});
    CHECK(cost->mean < 50 * MICROSECOND);
}

TEST(a_kind_that_was_as_long_alone_is_not_taken_to_have_waited) {
    struct cost *cost = cost_of(1250 * MICROSECOND);
    for (unsigned i = 0; i < 40; i++)
        cost_learn(cost, (struct timing){1250 * MICROSECOND, WHOLE, 1});
    CHECK_EQUAL(cost->mean, 1250 * MICROSECOND);
}

// Half of the words are near the present, where they pass the first checks.
static void fill_with_garbage(word *words, size_t size, uint64_t *seed, uint64_t now) {
    for (size_t i = 0; i < size / sizeof *words; i++) {
        uint64_t value = next_random(seed) << 32 ^ next_random(seed);
        words[i] =
            next_random(seed) % 2 ? value : now + value % (8 * MILLISECOND) - 4 * MILLISECOND;
    }
}

TEST(whatever_a_neighbour_writes_it_is_yielded_to_only_within_its_share) {
    static struct neighbours neighbours = {.count = 1};
    struct neighbour *neighbour = &neighbours.list[0];
    *neighbour = (struct neighbour){.id = 1, .terms = {.share = 200, .priority = true}};
    const struct standing below_its_floor = {.terms = {.share = 800}, .usage = USAGE_WINDOW / 2};
    uint64_t seed = 1;
    uint64_t yielded = 0;
    uint64_t now = START;
    while (now < START + 20 * SECOND) {
        struct gpu_activity activity;
        struct contention contention = {0};
        fill_with_garbage(&activity.usage, sizeof activity, &seed, now);
        neighbour->activity = activity_summarize(&activity, -1, now);
        activity_add_contention(&contention, &neighbour->activity, &neighbour->history.in_flight,
                                MILLISECOND);
        CHECK(contention_since(&contention, 0, MILLISECOND) <= 2 * WHOLE * ACTIVITY_PROCESSES);
        struct verdict verdict = fairness_decide(&neighbours, below_its_floor, now);
        CHECK(verdict.max_queue >= 25 * MILLISECOND);
        uint64_t wait = verdict.yield_until ? verdict.yield_until - now : 0;
        yielded += wait;
        now += wait ? wait : MILLISECOND;
    }
    CHECK(yielded > 3 * SECOND && yielded < 4300 * MILLISECOND);
}

enum {
    THREADS = 4,
    ROUNDS = 20000,
};

// More kinds than the table has entries, so that threads also take each other's.
static void *launch_at_random(void *number) {
    uint64_t seed = (uintptr_t)number + 1;
    for (int i = 0; i < ROUNDS; i++) {
        struct cost *cost = costs_find(&costs, next_random(&seed) % 20000 << 32);
        if (cost_note_launch(cost))
            cost_schedule(cost, next_random(&seed), START);
        uint64_t elapsed = next_random(&seed) % SECOND;
        cost_learn(cost, (struct timing){elapsed, next_random(&seed) % 3 * WHOLE, 2});
        CHECK(cost->mean < 2 * SECOND);
        pay(quarter, MILLISECOND);
    }
    return NULL;
}

TEST(threads_lose_no_charge) {
    pthread_t threads[THREADS];
    save_up();
    pay(quarter, 125 * MILLISECOND);
    for (uintptr_t i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, launch_at_random, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    CHECK_EQUAL(ledger->gpus[0].pace.paid_until, START + 4 * MILLISECOND * THREADS * ROUNDS);
}
