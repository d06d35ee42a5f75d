// The few CUDA functions that the library stands in front of, for what the gate cannot see: the
// lifetime of contexts, managed memory, and launches.
#pragma once

#include "driver.h"
#include <stdbool.h>

// Each row is a symbol; the name, first version and flags by which cuGetProcAddress gives it; and
// its handler. No hooked function has more than eleven arguments, and all are integers or pointers.
#define MEMORY_HOOKS(X)                                                                            \
    X(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, 7000, 0, hook_retain)                    \
    X(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease, 7000, 0, hook_release)                 \
    X(cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxRelease, 11000, 0, hook_release)             \
    X(cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset, 7000, 0, hook_reset)                       \
    X(cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxReset, 11000, 0, hook_reset)                   \
    X(cuCtxCreate, cuCtxCreate, 2000, 0, hook_create)                                              \
    X(cuCtxCreate_v2, cuCtxCreate, 3020, 0, hook_create)                                           \
    X(cuCtxCreate_v3, cuCtxCreate, 11040, 0, hook_create)                                          \
    X(cuCtxCreate_v4, cuCtxCreate, 12050, 0, hook_create)                                          \
    X(cuCtxDestroy, cuCtxDestroy, 2000, 0, hook_destroy)                                           \
    X(cuCtxDestroy_v2, cuCtxDestroy, 4000, 0, hook_destroy)                                        \
    X(cuMemAllocManaged, cuMemAllocManaged, 6000, 0, hook_alloc_managed)                           \
    X(cuMemFree_v2, cuMemFree, 3020, 0, hook_free)                                                 \
    X(cuMemFreeAsync, cuMemFreeAsync, 11020, 1, hook_free)                                         \
    X(cuMemFreeAsync_ptsz, cuMemFreeAsync, 11020, 2, hook_free)                                    \
    X(cuGetProcAddress, cuGetProcAddress, 11030, 0, hook_get_proc_address)                         \
    X(cuGetProcAddress_v2, cuGetProcAddress, 12000, 0, hook_get_proc_address)

// These are handed out only in a container with a compute share.
#define SHARE_HOOKS(X)                                                                             \
    X(cuLaunchKernel, cuLaunchKernel, 4000, 1, hook_launch)                                        \
    X(cuLaunchKernel_ptsz, cuLaunchKernel, 7000, 2, hook_launch)                                   \
    X(cuLaunchKernelEx, cuLaunchKernelEx, 11060, 1, hook_launch_ex)                                \
    X(cuLaunchKernelEx_ptsz, cuLaunchKernelEx, 11060, 2, hook_launch_ex)                           \
    X(cuLaunchCooperativeKernel, cuLaunchCooperativeKernel, 9000, 1, hook_launch)                  \
    X(cuLaunchCooperativeKernel_ptsz, cuLaunchCooperativeKernel, 9000, 2, hook_launch)             \
    X(cuGraphLaunch, cuGraphLaunch, 10000, 1, hook_launch_graph)                                   \
    X(cuGraphLaunch_ptsz, cuGraphLaunch, 10000, 2, hook_launch_graph)                              \
    X(cuStreamBeginCapture_v2, cuStreamBeginCapture, 10010, 1, hook_begin_capture)                 \
    X(cuStreamBeginCapture_v2_ptsz, cuStreamBeginCapture, 10010, 2, hook_begin_capture)            \
    X(cuStreamBeginCaptureToGraph, cuStreamBeginCaptureToGraph, 12030, 1, hook_begin_capture)      \
    X(cuStreamBeginCaptureToGraph_ptsz, cuStreamBeginCaptureToGraph, 12030, 2, hook_begin_capture) \
    X(cuLaunchCooperativeKernelMultiDevice, cuLaunchCooperativeKernelMultiDevice, 9000, 0,         \
      hook_launch_multi)                                                                           \
    X(cuLaunch, cuLaunch, 2000, 0, hook_launch_block)                                              \
    X(cuLaunchGrid, cuLaunchGrid, 2000, 0, hook_launch_grid)                                       \
    X(cuLaunchGridAsync, cuLaunchGridAsync, 2000, 0, hook_launch_grid_async)

#define HOOKS(X) MEMORY_HOOKS(X) SHARE_HOOKS(X)

// Such arguments travel in the same registers and stack slots whatever their types. Passing eleven
// on keeps the ABI that the caller chose. A handler casts those that it reads.
#define CUDA_PARAMS                                                                                \
    uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f, uintptr_t g,     \
        uintptr_t h, uintptr_t i, uintptr_t j, uintptr_t k
typedef int cuda_function(CUDA_PARAMS);

struct cuda_call {
    cuda_function *function;
    bool per_thread; // stream 0 is the thread's own
    uintptr_t args[11];
};

static inline int call_driver(const struct cuda_call *call) {
    const uintptr_t *a = call->args;
    return call->function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
}

// launches.c
int hook_launch(const struct cuda_call *call);
int hook_launch_ex(const struct cuda_call *call);
int hook_launch_multi(const struct cuda_call *call);
int hook_launch_block(const struct cuda_call *call);
int hook_launch_grid(const struct cuda_call *call);
int hook_launch_grid_async(const struct cuda_call *call);
int hook_launch_graph(const struct cuda_call *call);
int hook_begin_capture(const struct cuda_call *call);

// contexts.c
int hook_retain(const struct cuda_call *call);
int hook_release(const struct cuda_call *call);
int hook_reset(const struct cuda_call *call);
int hook_create(const struct cuda_call *call);
int hook_destroy(const struct cuda_call *call);
int hook_alloc_managed(const struct cuda_call *call);
int hook_free(const struct cuda_call *call);

// hooks.c
int hook_get_proc_address(const struct cuda_call *call);
bool hooks_include(const char *name);

// What to give a caller that looked up a hooked name and found `address`: our stand-in if that is
// the driver's, NULL if it is only our own export, and otherwise the same.
void *hooks_substitute(const char *name, void *address);

// A library was unloaded, and it may have been the driver.
void hooks_forget_addresses(void);
