// Reads the stream and the kind of work out of each form of launch.
#include "compute/launch.h"

#include "compute/throttle.h"

// How CUlaunchConfig starts.
struct shape {
    uint32_t grid[3], block[3], shared_bytes;
    uintptr_t stream;
};

// CUDA_LAUNCH_PARAMS.
struct multi_launch {
    uintptr_t function;
    struct shape shape;
};

// Libraries run one kernel in one shape for work of any size. The kernel before it tells such uses
// apart, with its size to a factor of two: finer sizes would multiply the kinds.
static int submit_kernel(const struct cuda_call *call, uintptr_t function,
                         const struct shape *shape) {
    static _Thread_local uint64_t previous __attribute__((tls_model("initial-exec")));
    uint64_t blocks = (uint64_t)shape->grid[0] * shape->grid[1] * shape->grid[2];
    uint64_t threads = (uint64_t)shape->block[0] * shape->block[1] * shape->block[2];
    uint64_t kernel = mix(mix(0, function), size_class(blocks) << 32 | threads);
    uint64_t key = mix(mix(0, previous), kernel);
    previous = mix(function, (uint64_t)__builtin_clzll(blocks | 1));
    return throttle_launch(call, shape->stream, key);
}

// The driver's launch leaves the caches cold, so these two are each one straight run of code.
__attribute__((flatten)) int launch_kernel(const struct cuda_call *call) {
    const uintptr_t *a = call->args;
    struct shape shape = {.stream = a[8]};
    for (int i = 0; i < 3; i++) {
        shape.grid[i] = (uint32_t)a[1 + i];
        shape.block[i] = (uint32_t)a[4 + i];
    }
    return submit_kernel(call, a[0], &shape);
}

__attribute__((flatten)) int launch_kernel_ex(const struct cuda_call *call) {
    const struct shape *shape = (const struct shape *)call->args[0];
    return shape ? submit_kernel(call, call->args[1], shape) : call_driver(call);
}

// All parts of a multi-device launch are alike. Only the first one's GPU is throttled.
int launch_multi_device(const struct cuda_call *call) {
    const struct multi_launch *first = (const struct multi_launch *)call->args[0];
    return first && (uint32_t)call->args[1] ? submit_kernel(call, first->function, &first->shape)
                                            : call_driver(call);
}

int launch_block(const struct cuda_call *call) {
    return submit_kernel(call, call->args[0], &(struct shape){.grid = {1, 1, 1}});
}

static int submit_grid(const struct cuda_call *call, uintptr_t stream) {
    struct shape shape = {{(uint32_t)call->args[1], (uint32_t)call->args[2], 1}, .stream = stream};
    return submit_kernel(call, call->args[0], &shape);
}

int launch_grid(const struct cuda_call *call) {
    return submit_grid(call, 0);
}

int launch_grid_async(const struct cuda_call *call) {
    return submit_grid(call, call->args[3]);
}

int launch_graph(const struct cuda_call *call) {
    return throttle_launch(call, call->args[1], mix(1, call->args[0]));
}

int launch_begin_capture(const struct cuda_call *call) {
    throttle_expect_captures();
    return call_driver(call);
}
