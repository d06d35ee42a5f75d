// The state of the stand-in for libcuda.so.1. One lock guards all of it.
#pragma once

#include "sim.h"

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    NOT_FOUND = 500,
    NOT_READY = 600,
    CONTEXT_IS_DESTROYED = 709,
    UNKNOWN = 999,
};

// A piece of video memory, and the host pages that stand in for its content.
struct block {
    struct block *next;
    struct context *context; // it ends with this context, if any
    uint32_t handle;         // 0 for host and managed memory
    uint64_t bytes;
    char *address;
    unsigned users;  // small allocations in it, or its handle and its mappings
    uint64_t carved; // how much of it small allocations have taken; 0 if it is one piece
    uint64_t newest; // where the latest of them starts; only its space is used again
    struct pool *pool;
};

struct context {
    uint64_t id; // 0 when it is not alive
    unsigned gpu;
    uint32_t channel_group;
    unsigned retains;
    struct block *stack;
};

extern struct cuda {
    bool initialized;
    struct client client;
    int count;
    struct {
        unsigned gpu;
        uint64_t total;
        struct context primary;
    } devices[RM_MAX_GPUS];
    struct block *blocks;
} cuda;

int cuda_lock(void);
void cuda_unlock(const int *unused);
int result_of(uint32_t status);
int current_context(struct context **context);

int block_new(unsigned gpu, struct context *context, uint64_t bytes, struct block **block);
int block_on_host(struct context *context, uint64_t bytes, struct block **block);
void block_free(struct block *block);
struct block *block_at(const char *address);

API uint64_t simClock(uint64_t until);
API void simHostWork(uint64_t duration);
bool work_is_virtual(void);
int work_submit(unsigned gpu, uintptr_t stream, uint64_t cost, uint64_t *sequence);
uint64_t work_latest(unsigned gpu);
int work_exchange(unsigned gpu, uint64_t until);
int work_finish(unsigned gpu);
int work_time_of(unsigned gpu, uint64_t sequence, uint64_t *at);

// Puts work that takes so long into a stream.
struct stream;
int stream_enqueue(struct stream *stream, bool per_thread, uint64_t cost);

API void simCheckpoint(uint64_t from, uint64_t until);

// While the process is checkpointed, the first of these blocks and the second crashes.
void checkpoint_wait(void);
void checkpoint_forbid(void);

// Each of these starts an API function.
#define ENTER                                                                                      \
    __attribute__((cleanup(cuda_unlock), unused)) const int locked = cuda_lock();                  \
    if (!cuda.initialized)                                                                         \
    return NOT_INITIALIZED

#define ENTER_DEVICE(device)                                                                       \
    ENTER;                                                                                         \
    if ((device) < 0 || (device) >= cuda.count)                                                    \
    return INVALID_DEVICE

#define ENTER_CONTEXT                                                                              \
    ENTER;                                                                                         \
    struct context *context = NULL;                                                                \
    TRY(current_context(&context))

#define TRY(call)                                                                                  \
    do {                                                                                           \
        int tried = (call);                                                                        \
        if (tried != SUCCESS)                                                                      \
            return tried;                                                                          \
    } while (0)

#define ALIAS(name, target) API __typeof__(target)(name) __attribute__((alias(#target)))

// Defines a function, and its form for the thread's own stream. The body may use `per_thread`.
#define FORMS(name, suffix, body, ...)                                                             \
    API int name(__VA_ARGS__) {                                                                    \
        const bool per_thread = false;                                                             \
        return body;                                                                               \
    }                                                                                              \
    API int name##suffix(__VA_ARGS__) {                                                            \
        const bool per_thread = true;                                                              \
        return body;                                                                               \
    }
