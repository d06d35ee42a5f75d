// Keeps a simulated GPU busy on the virtual clock, and prints its slowest step's
// nanoseconds, leaving out the first second. Times in its arguments are microseconds:
//
//   load START END KERNEL LAUNCHES PAUSE [KERNEL LAUNCHES PAUSE]...
//
// A step is so many launches of such a kernel, a synchronisation and a pause, for each triple.
// A letter may come before KERNEL: g for one graph that is updated to that cost, n for a new
// function at every launch, s for one that takes 300 ms to load.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize(void);
int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned,
                   unsigned, void *stream, void *, void *);
int cuGraphLaunch(void *graph, void *stream);
uint64_t simClock(uint64_t until);

static const uint64_t second = 1000000000;

int clock_gettime(clockid_t clock_id, struct timespec *tp) {
    (void)clock_id;
    uint64_t now = simClock(0);
    *tp = (struct timespec){(time_t)(now / second), (long)(now % second)};
    return 0;
}

int clock_nanosleep(clockid_t clock_id, int flags, const struct timespec *req,
                    struct timespec *rem) {
    (void)clock_id, (void)rem;
    simClock((flags ? 0 : simClock(0)) + (uint64_t)req->tv_sec * second + (uint64_t)req->tv_nsec);
    return 0;
}

static uint64_t number(const char *text) {
    return strtoull(text, NULL, 10);
}

static uint64_t end;

// A simulated graph is its nodes and its cost; a function is the time that it takes to load.
static int launch(const char *kernel) {
    static uint64_t loaded;
    static uint64_t one_graph[3];
    static uint64_t functions[4096];
    static size_t used;
    uint64_t time = number(kernel + (*kernel > '9'));
    uint64_t *function = &loaded;
    if (*kernel == 'g') {
        one_graph[1] = 1000 * time;
        return cuGraphLaunch(one_graph, NULL);
    }
    if (*kernel == 'n') {
        function = &functions[used++ % 4096];
        *function = 200000;
    } else if (*kernel == 's') {
        function = &functions[0];
        *function = used++ ? 0 : 300000000;
    }
    return cuLaunchKernel(function, (unsigned)time - 1, 1, 1, 1, 1, 1, 0, 0, 0, 0);
}

static void step(char **triples) {
    for (; triples[0] && triples[1] && triples[2]; triples += 3) {
        for (uint64_t n = number(triples[1]); n > 0 && simClock(0) < end; n--) {
            if (launch(triples[0]) != 0)
                exit(1);
        }
        cuCtxSynchronize();
        uint64_t pause_end = simClock(0) + 1000 * number(triples[2]);
        simClock(pause_end < end ? pause_end : end);
    }
}

int main(int argc, char **argv) {
    void *context = NULL;
    if (argc < 6 || cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context))
        return 1;
    uint64_t zero = simClock(1);
    uint64_t start = simClock(zero + 1000 * number(argv[1]));
    uint64_t slowest = 0;
    end = zero + 1000 * number(argv[2]);
    for (uint64_t began = start; began < end; began = simClock(0)) {
        step(argv + 3);
        if (began > start + second && simClock(0) - began > slowest)
            slowest = simClock(0) - began;
    }
    printf("%" PRIu64 "\n", slowest);
    return 0;
}
