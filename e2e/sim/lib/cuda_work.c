// Hands kernels and events to the simulator's engine, and keeps this process's place on its clock.
#include "cuda.h"
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    QUEUE_DEPTH = 1024, // a launch blocks beyond this
    MARKS_KEPT = 4096,
};

static struct engine {
    struct sim_work next;
    uint64_t submitted, finished;
    struct mark {
        uint64_t sequence, at;
    } marks[MARKS_KEPT];
} engines[RM_MAX_GPUS];

static uint64_t virtual_now; // 0 on the real clock

static uint64_t now(void) {
    struct timespec real = {0};
    if (virtual_now)
        return virtual_now;
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &real);
    return (uint64_t)real.tv_sec * 1000000000 + (uint64_t)real.tv_nsec;
}

// A process that went on after a lost answer would submit its work again, and so give a test
// figures that look real and are wrong.
static int send_work(unsigned gpu, struct sim_work *work) {
    uint32_t status =
        client_control(&cuda.client, cuda.client.gpus[gpu].subdevice, SIM_WORK, work, sizeof *work);
    if (virtual_now && status == RM_CALL_FAILED) {
        (void)fputs("simulated GPU: a request on the virtual clock got no answer\n", stderr);
        _exit(1);
    }
    return result_of(status);
}

static int exchange(unsigned gpu, uint64_t until, uint64_t sequence) {
    struct engine *engine = &engines[gpu];
    struct sim_work *work = &engine->next;
    bool more = true;
    while (more) {
        work->now = until > now() ? until : now();
        work->await = sequence;
        TRY(send_work(gpu, work));
        for (uint64_t i = 0; i < work->count; i++) {
            engine->marks[work->items[i].sequence % MARKS_KEPT].sequence = work->items[i].sequence;
            engine->marks[work->items[i].sequence % MARKS_KEPT].at = work->items[i].at;
        }
        virtual_now = work->is_virtual ? work->now : 0;
        engine->finished = work->finished;
        more = work->count == SIM_BATCH || engine->finished < sequence;
        work->count = 0;
        if (engine->finished < sequence)
            usleep(100);
    }
    return SUCCESS;
}

bool work_is_virtual(void) {
    return virtual_now;
}

int work_exchange(unsigned gpu, uint64_t until) {
    return exchange(gpu, until, 0);
}

int work_submit(unsigned gpu, uintptr_t stream, uint64_t cost, uint64_t *sequence) {
    struct engine *engine = &engines[gpu];
    checkpoint_wait();
    if (virtual_now) // the host's time for the call, as on an H200's machine
        virtual_now += cost ? 4000 : 1400;
    *sequence = ++engine->submitted;
    engine->next.items[engine->next.count++] = (struct sim_item){now(), cost, *sequence, stream};
    bool may_have_room = *sequence - engine->finished < QUEUE_DEPTH + SIM_BATCH;
    if (virtual_now && engine->next.count < SIM_BATCH && may_have_room)
        return SUCCESS;
    return exchange(gpu, 0, *sequence > QUEUE_DEPTH ? *sequence - QUEUE_DEPTH : 0);
}

uint64_t work_latest(unsigned gpu) {
    checkpoint_wait();
    return engines[gpu].submitted;
}

int work_finish(unsigned gpu) {
    checkpoint_wait();
    const struct engine *engine = &engines[gpu];
    return engine->finished < engine->submitted ? exchange(gpu, 0, engine->submitted) : SUCCESS;
}

int work_time_of(unsigned gpu, uint64_t sequence, uint64_t *at) {
    const struct engine *engine = &engines[gpu];
    const struct mark *mark = &engine->marks[sequence % MARKS_KEPT];
    checkpoint_forbid();
    if (mark->sequence != sequence && virtual_now != engine->next.now)
        TRY(exchange(gpu, 0, 0));
    if (mark->sequence != sequence)
        return engine->finished < sequence ? NOT_READY : UNKNOWN;
    *at = mark->at;
    return SUCCESS;
}

// For a program on the virtual clock, which must send its own and its libraries' clock_gettime and
// clock_nanosleep here. Sleeps until the instant unless that is 0, and returns the time.
uint64_t simClock(uint64_t until) {
    if (until && exchange(cuda.devices[0].gpu, until, 0) != SUCCESS)
        abort();
    return now();
}

// Lets virtual time pass in the program between two launches, without waiting for the others.
void simHostWork(uint64_t duration) {
    virtual_now += duration;
}
