// The few CUDA functions that the library stands in front of, for what the gate cannot see: the
// lifetime of contexts, and managed memory.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Each row is a symbol; the name, first version and flags by which cuGetProcAddress gives it; and
// its handler. No hooked function has more than six arguments, and all are integers or pointers.
#define HOOKS(X)                                                                                   \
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

enum {
    CUDA_SUCCESS = 0,
    CUDA_OUT_OF_MEMORY = 2,
    CUDA_NOT_INITIALIZED = 3,
};

// Such arguments travel in the same six registers whatever their types. Passing all six on keeps
// the ABI that the caller chose. A handler casts those that it reads.
#define CUDA_PARAMS uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f
typedef int cuda_function(CUDA_PARAMS);

struct cuda_call {
    cuda_function *function;
    uintptr_t args[6];
};

static inline int call_driver(const struct cuda_call *call) {
    const uintptr_t *a = call->args;
    return call->function(a[0], a[1], a[2], a[3], a[4], a[5]);
}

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
