// Keeps a simulated GPU busy on the virtual clock, and prints its slowest step's
// nanoseconds, leaving out the first second. Times in its arguments are microseconds:
//
//   load START END KERNEL LAUNCHES PAUSE [KERNEL LAUNCHES PAUSE]...
//
// A step is so many launches of such a kernel, a synchronisation and a pause, for each triple.
// A PAUSE of "-" leaves out the synchronisation too.
// A letter may come before KERNEL:
//
//   g  one graph that is updated to that cost
//   v  one graph whose cost varies at random, from nothing to twice that
//   n  a new function at every launch
//   k  one of 500 functions in turn
//   s  a function that takes 300 ms to load
//   o  one of four streams in turn
//   h  a kernel that the host takes three times as long to launch
//   c  a copy on the GPU
//   p  a kernel after which the program stops for a minute
//
// CHECKPOINT="FROM UNTIL" in the environment has the program checkpointed for that time.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize(void);
int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned,
                   unsigned, void *stream, void *, void *);
int cuGraphLaunch(void *graph, void *stream);
int cuMemcpyDtoDAsync_v2(void *to, void *from, uint64_t bytes, void *stream);
int cuStreamCreate(void **stream, unsigned flags);
uint64_t simClock(uint64_t until);
void simHostWork(uint64_t duration);
void simCheckpoint(uint64_t from, uint64_t until);

static const uint64_t second = 1000000000;

int clock_gettime(clockid_t clock_id, struct timespec *tp) {
    (void)clock_id;
    uint64_t now = simClock(0);
    *tp = (struct timespec){(time_t)(now / second), (long)(now % second)};
    return 0;
}

int clock_nanosleep(clockid_t clock_id, int flags, const struct timespec *req,
                    struct timespec *rem) {
    const uint64_t waking = 15000;
    (void)clock_id, (void)rem;
    uint64_t asked = (uint64_t)req->tv_sec * second + (uint64_t)req->tv_nsec;
    simClock((flags ? 0 : simClock(0)) + asked + (uint64_t)prctl(PR_GET_TIMERSLACK) + waking);
    return 0;
}

static uint64_t number(const char *text) {
    return strtoull(text, NULL, 10);
}

static uint64_t end;
static void *streams[4];

// A simulated graph is its nodes and its cost; a function is the time that it takes to load.
static int launch(const char *kernel) {
    static uint64_t loaded;
    static uint64_t one_graph[3];
    static uint64_t functions[4096];
    static size_t used;
    static uint64_t seed;
    uint64_t time = number(kernel + (*kernel > '9'));
    uint64_t *function = &loaded;
    void *stream = NULL;
    switch (*kernel) {
    case 'v':
        seed = seed * 6364136223846793005U + 1442695040888963407U;
        one_graph[1] = 1000 + (seed >> 33) % (2000 * time);
        return cuGraphLaunch(one_graph, NULL);
    case 'g':
        one_graph[1] = 1000 * time;
        return cuGraphLaunch(one_graph, NULL);
    case 'c':
        return cuMemcpyDtoDAsync_v2(NULL, NULL, 100000 * time, NULL);
    case 'n':
        function = &functions[used++ % 4096];
        *function = 200000;
        break;
    case 'k':
        function = &functions[used++ % 500];
        break;
    case 's':
        function = &functions[0];
        *function = used++ ? 0 : 300000000;
        break;
    case 'o':
        stream = streams[used++ % 4];
        break;
    case 'h':
        simHostWork(3000 * time);
        break;
    default:
        break;
    }
    int result = cuLaunchKernel(function, (unsigned)time - 1, 1, 1, 1, 1, 1, 0, stream, 0, 0);
    if (*kernel == 'p')
        simClock(simClock(0) + 60 * second);
    return result;
}

static void step(char **triples) {
    for (; triples[0] && triples[1] && triples[2]; triples += 3) {
        for (uint64_t n = number(triples[1]); n > 0 && simClock(0) < end; n--) {
            if (launch(triples[0]) != 0)
                exit(1);
        }
        if (*triples[2] == '-')
            continue;
        cuCtxSynchronize();
        uint64_t pause_end = simClock(0) + 1000 * number(triples[2]);
        simClock(pause_end < end ? pause_end : end);
    }
}

int main(int argc, char **argv) {
    void *context = NULL;
    if (argc < 6 || cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context))
        return 1;
    for (int i = 0; i < 4; i++)
        cuStreamCreate(&streams[i], 1);
    uint64_t zero = simClock(1);
    char *checkpoint = getenv("CHECKPOINT");
    if (checkpoint) {
        uint64_t from = strtoull(checkpoint, &checkpoint, 10);
        simCheckpoint(zero + 1000 * from, zero + 1000 * number(checkpoint));
    }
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
