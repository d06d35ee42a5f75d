// A library that has a driver function's name for its own use, and is not the driver.
int cuDevicePrimaryCtxRetain(void);
int cuDevicePrimaryCtxRetain(void) {
    return 34; // CUDA_ERROR_STUB_LIBRARY
}
