// The CUDA functions that the library calls on its own account. It never loads the driver.
#pragma once

#include <stdint.h>

enum {
    CUDA_SUCCESS = 0,
    CUDA_OUT_OF_MEMORY = 2,
    CUDA_NOT_INITIALIZED = 3,
    CUDA_NOT_READY = 600,
};

#define DRIVER_FUNCTIONS(X)                                                                        \
    X(cuCtxGetCurrent)                                                                             \
    X(cuCtxGetDevice)                                                                              \
    X(cuCtxGetId)                                                                                  \
    X(cuCtxPopCurrent_v2)                                                                          \
    X(cuCtxPushCurrent_v2)                                                                         \
    X(cuDeviceGetUuid)                                                                             \
    X(cuDevicePrimaryCtxGetState)                                                                  \
    X(cuEventCreate)                                                                               \
    X(cuEventElapsedTime)                                                                          \
    X(cuEventQuery)                                                                                \
    X(cuEventRecord) X(cuStreamGetCtx) X(cuStreamIsCapturing) X(cuThreadExchangeStreamCaptureMode)

#define DRIVER_INDEX(symbol) DRIVER_##symbol,
enum driver_function {
    DRIVER_FUNCTIONS(DRIVER_INDEX) DRIVER_FUNCTION_COUNT,
};

// Returns the function's status, or CUDA_NOT_INITIALIZED if the driver lacks it.
int driver_call(enum driver_function function, uintptr_t a, uintptr_t b, uintptr_t c);
#define DRIVER(symbol, a, b, c)                                                                    \
    driver_call(DRIVER_##symbol, (uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c))

void driver_forget_addresses(void);
