// Streams, launches, events and graphs. A kernel takes a microsecond, and one more for each block.
#include "cuda.h"
#include <stdlib.h>

enum {
    RELAXED = 2,
    EVENT_WITHOUT_TIMING = 2,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_UNSUPPORTED = 900,
};

struct graph {
    uint64_t nodes, cost;
    bool invalidated;
};

struct stream {
    struct context *context;
    struct graph *capture;
};

struct event {
    struct context *context;
    uint64_t context_id, sequence;
    bool is_timed;
};

struct config {
    uint32_t grid[3], block[3], shared_bytes;
    struct stream *stream;
};

static __thread struct stream own_stream;
static __thread int capture_mode;
static struct graph *latest_capture; // in progress

// Handle 0 is the legacy stream, or in the _ptsz forms the thread's own, which is also handle 2.
static struct stream *find(struct stream *stream, bool per_thread) {
    if ((uintptr_t)stream == 2 || (!stream && per_thread))
        return &own_stream;
    return (uintptr_t)stream == 1 ? NULL : stream;
}

static int context_of(const struct stream *stream, struct context **context) {
    if (!stream || !stream->context)
        return current_context(context);
    *context = stream->context;
    return (*context)->id ? SUCCESS : CONTEXT_IS_DESTROYED;
}

static int enqueue(struct stream *stream, uint64_t cost, uint64_t *sequence) {
    ENTER;
    struct context *context = NULL;
    TRY(context_of(stream, &context));
    if (!stream || !stream->capture)
        return work_submit(context->gpu, (uintptr_t)stream, cost, sequence);
    stream->capture->nodes++;
    stream->capture->cost += cost;
    return SUCCESS;
}

int stream_enqueue(struct stream *stream, bool per_thread, uint64_t cost) {
    return enqueue(find(stream, per_thread), cost, &(uint64_t){0});
}

// On the virtual clock a function may take time to load, at its first launch.
static struct stream *after_loading(uint64_t *load_time, struct stream *stream) {
    if (work_is_virtual() && *load_time)
        simClock(simClock(0) + *load_time);
    if (work_is_virtual())
        *load_time = 0;
    return stream;
}

static int launch(struct stream *stream, uint64_t blocks) {
    uint64_t sequence = 0;
    return enqueue(stream, (blocks + 1) * 1000, &sequence);
}

#define BOTH(name, ...) FORMS(name, _ptsz, __VA_ARGS__)
#define UNUSED __attribute__((unused))
#define SHAPE                                                                                      \
    UNUSED void *function, unsigned x, unsigned y, unsigned z, UNUSED unsigned threads_x,          \
        UNUSED unsigned threads_y, UNUSED unsigned threads_z, UNUSED unsigned shared_bytes,        \
        struct stream *stream

static int begin_capture(struct stream *stream) {
    ENTER;
    if (!stream || stream->capture)
        return CAPTURE_UNSUPPORTED;
    latest_capture = stream->capture = calloc(1, sizeof(struct graph));
    return stream->capture ? SUCCESS : OUT_OF_MEMORY;
}

BOTH(cuLaunchKernel, launch(after_loading(function, find(stream, per_thread)), (uint64_t)x *y *z),
     SHAPE)
BOTH(cuLaunchCooperativeKernel, launch(find(stream, per_thread), (uint64_t)x *y *z), SHAPE)
BOTH(cuLaunchKernelEx,
     launch(find(c->stream, per_thread), (uint64_t)c->grid[0] * c->grid[1] * c->grid[2]),
     const struct config *c)
BOTH(cuGraphLaunch, enqueue(find(stream, per_thread), graph->cost, &(uint64_t){0}),
     const struct graph *graph, struct stream *stream)
BOTH(cuStreamBeginCapture_v2, begin_capture(find(stream, per_thread)), struct stream *stream)

BOTH(cuStreamBeginCaptureToGraph, begin_capture(find(stream, per_thread)), struct stream *stream)

API int cuLaunchGridAsync(UNUSED void *function, unsigned x, unsigned y, struct stream *stream) {
    return launch(find(stream, false), (uint64_t)x * y);
}

API int cuLaunchGrid(void *function, unsigned x, unsigned y) {
    return cuLaunchGridAsync(function, x, y, NULL);
}

// This form has no grid, so the function's handle stands for its blocks.
API int cuLaunch(uintptr_t function) {
    return launch(NULL, function);
}

struct multi_launch {
    void *function;
    struct config config;
};

API int cuLaunchCooperativeKernelMultiDevice(const struct multi_launch *first) {
    return cuLaunchKernelEx(&first->config);
}

API int cuStreamEndCapture(struct stream *stream, struct graph **graph) {
    ENTER;
    if (!(stream = find(stream, false)) || !stream->capture)
        return INVALID_VALUE;
    *graph = stream->capture;
    latest_capture = stream->capture = NULL;
    return (*graph)->invalidated ? CAPTURE_INVALIDATED : SUCCESS;
}

API int cuStreamIsCapturing(struct stream *stream, int *status) {
    ENTER;
    *status = (stream = find(stream, false)) && stream->capture;
    return SUCCESS;
}

API int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return SUCCESS;
}

API int cuGraphGetNodes(const struct graph *graph, UNUSED void *nodes, uint64_t *count) {
    *count = graph->nodes;
    return SUCCESS;
}

API int cuGraphInstantiateWithFlags(struct graph **executable, struct graph *graph) {
    *executable = graph;
    return SUCCESS;
}

API int cuStreamCreate(struct stream **stream) {
    ENTER_CONTEXT;
    if (!(*stream = calloc(1, sizeof **stream)))
        return OUT_OF_MEMORY;
    (*stream)->context = context;
    return SUCCESS;
}

API int cuStreamDestroy_v2(struct stream *stream) {
    free(stream);
    return SUCCESS;
}

API int cuStreamGetCtx(struct stream *stream, struct context **context) {
    ENTER;
    return context_of(find(stream, false), context);
}

API int cuEventCreate(struct event **event, unsigned flags) {
    ENTER_CONTEXT;
    if (!(*event = calloc(1, sizeof **event)))
        return OUT_OF_MEMORY;
    **event = (struct event){context, context->id, 0, !(flags & EVENT_WITHOUT_TIMING)};
    return SUCCESS;
}

// The real library has freed such an event, and may crash.
static void check_alive(const struct event *event) {
    if (event->context->id != event->context_id)
        abort();
}

// On an H100, an event without timing took nothing from another process, and one with timing took a
// switch to its process and back. The first kind passes here with all of the process's earlier
// work.
API int cuEventRecord(struct event *event, struct stream *stream) {
    check_alive(event);
    if (event->is_timed)
        return enqueue(find(stream, false), 0, &event->sequence);
    ENTER;
    event->sequence = work_latest(event->context->gpu);
    return SUCCESS;
}

// Asking after an event spoils a capture on any stream, unless the thread's mode is relaxed.
static int time_of(const struct event *event, uint64_t *at) {
    ENTER;
    check_alive(event);
    if (latest_capture && capture_mode != RELAXED) {
        latest_capture->invalidated = true;
        return CAPTURE_UNSUPPORTED;
    }
    return work_time_of(event->context->gpu, event->sequence, at);
}

API int cuEventQuery(const struct event *event) {
    int result = time_of(event, &(uint64_t){0});
    return result == UNKNOWN && !event->is_timed ? SUCCESS : result; // It has passed, at no time.
}

API int cuEventElapsedTime(float *milliseconds, const struct event *start,
                           const struct event *stop) {
    uint64_t from = 0;
    uint64_t to = 0;
    TRY(time_of(stop, &to));
    TRY(time_of(start, &from));
    *milliseconds = (float)(to - from) / 1e6F;
    return SUCCESS;
}
