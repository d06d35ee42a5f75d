// Keeps a simulated GPU busy on the virtual clock, and prints its slowest step's
// nanoseconds, leaving out the first second. Times in its arguments are microseconds:
//
//   load START END KERNEL LAUNCHES PAUSE [KERNEL LAUNCHES PAUSE]...
//
// A step is so many launches of such a kernel, a synchronisation and a pause, for each triple.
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

int main(int argc, char **argv) {
    void *context = NULL;
    if (argc < 6 || cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context))
        return 1;
    uint64_t zero = simClock(1);
    uint64_t start = simClock(zero + 1000 * number(argv[1]));
    uint64_t end = zero + 1000 * number(argv[2]);
    uint64_t slowest = 0;
    for (uint64_t began = start; began < end; began = simClock(0)) {
        for (int i = 3; i + 2 < argc; i += 3) {
            for (uint64_t n = number(argv[i + 1]); n > 0 && simClock(0) < end; n--) {
                if (cuLaunchKernel(argv, (unsigned)number(argv[i]) - 1, 1, 1, 1, 1, 1, 0, 0, 0, 0))
                    return 1;
            }
            cuCtxSynchronize();
            simClock(simClock(0) + 1000 * number(argv[i + 2]));
        }
        if (began > start + second && simClock(0) - began > slowest)
            slowest = simClock(0) - began;
    }
    printf("%" PRIu64 "\n", slowest);
    return 0;
}
