// The ledger between processes that race, stop and die.
#include "harness.h"
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    LIMIT = 100,
    RACERS = 8,
};

static struct ledger_ref gpu(void) {
    return (struct ledger_ref){ledger, 0};
}

static unsigned claim(void) {
    int slot = ledger_claim(ledger, 2, ledger_path);
    CHECK(slot >= 0);
    return (unsigned)slot;
}

static bool reserve(unsigned slot, uint64_t pages) {
    uint64_t used = 0;
    return ledger_reserve(gpu(), slot, pages, LIMIT, &used);
}

static pthread_barrier_t barrier;
static atomic_int winners;

static void *race(void *unused) {
    unsigned slot = claim();
    for (int round = 0; round < 400; round++) {
        pthread_barrier_wait(&barrier);
        bool won = reserve(slot, 60);
        winners += won;
        pthread_barrier_wait(&barrier);
        CHECK_EQUAL(winners, (uint64_t)round + 1);
        if (won)
            ledger_release(gpu(), slot, 60);
    }
    return unused;
}

TEST(every_race_has_exactly_one_winner) {
    pthread_t threads[RACERS];
    pthread_barrier_init(&barrier, NULL, RACERS);
    for (int i = 0; i < RACERS; i++)
        CHECK(pthread_create(&threads[i], NULL, race, NULL) == 0);
    for (int i = 0; i < RACERS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    CHECK_EQUAL(ledger_used(gpu()), 0);
}

static volatile enum {
    UNDECIDED,
    LOST,
    WON,
} * outcome;

// Starts a process that is about to reserve 60 pages.
static pid_t start_traced(void) {
    *outcome = UNDECIDED;
    pid_t child = fork();
    if (child == 0) {
        unsigned slot = claim();
        if (ptrace(PTRACE_TRACEME, 0, NULL, NULL) == 0 && kill(getpid(), SIGSTOP) == 0)
            *outcome = reserve(slot, 60) ? WON : LOST;
        _exit(0);
    }
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child);
    if (!WIFSTOPPED(status))
        skip("stepping through a charge needs ptrace");
    return child;
}

// Returns how many instructions the process ran; it is not run past its decision.
static unsigned step(pid_t child, unsigned most) {
    unsigned steps = 0;
    for (; steps < most && *outcome == UNDECIDED; steps++)
        CHECK(!ptrace(PTRACE_SINGLESTEP, child, NULL, NULL) && waitpid(child, NULL, 0) == child);
    return steps;
}

static void end(pid_t child, int signal, unsigned own_slot) {
    CHECK(signal ? !kill(child, signal) : !ptrace(PTRACE_DETACH, child, NULL, NULL));
    CHECK(waitpid(child, NULL, 0) == child);
    ledger_reclaim(gpu(), ledger_path, (int)own_slot);
}

static void interrupt_at_each_step(int signal) {
    outcome = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    unsigned own = claim();
    pid_t child = start_traced();
    unsigned length = step(child, UINT32_MAX);
    end(child, SIGKILL, own);
    // Sanitizers make a charge thousands of instructions long; those builds try a sample.
    unsigned stride = length < 200 ? 1 : length / 4;
    unsigned wins = 0;
    unsigned tries = 0;
    for (unsigned steps = 0; steps < length + stride; steps += stride, tries++) {
        child = start_traced();
        step(child, steps);
        bool won = reserve(own, 60); // while the other stands still
        wins += won;
        end(child, signal, own);
        CHECK(signal || *outcome == (won ? LOST : WON));
        if (won)
            ledger_release(gpu(), own, 60);
        CHECK_EQUAL(ledger_used(gpu()), 0);
    }
    CHECK(wins > 0 && wins < tries);
}

TEST(a_process_stopped_at_any_instruction_of_a_charge_blocks_nobody) {
    interrupt_at_each_step(0);
}

TEST(a_process_killed_at_any_instruction_of_a_charge_leaves_nothing) {
    interrupt_at_each_step(SIGKILL);
}

TEST(a_slot_outlives_its_descriptors) {
    CHECK(reserve(claim(), 60));
    for (int fd = 3; fd < 64; fd++)
        close(fd);
    ledger_reclaim(gpu(), ledger_path, -1);
    CHECK_EQUAL(ledger_used(gpu()), 60);
}

static void hold_and_exit(void) {
    CHECK(reserve(claim(), LIMIT));
}

TEST(a_dead_slot_is_claimed_again_empty) {
    for (int i = 0; i < 3; i++)
        in_child(hold_and_exit);
    CHECK_EQUAL(claim(), 0);
    CHECK_EQUAL(ledger_used(gpu()), 0);
}

TEST(a_garbage_ledger_neither_hangs_nor_strays) {
    uint64_t seed = 3;
    for (size_t i = 0; i < sizeof *ledger / sizeof(word); i++)
        ((word *)ledger)[i] = next_random(&seed) << 33 ^ next_random(&seed);
    unsigned slot = claim();
    ledger_reclaim(gpu(), ledger_path, (int)slot);
    CHECK_EQUAL(ledger_used(gpu()), 0);
    CHECK(!reserve(slot, LIMIT + 1));
}
