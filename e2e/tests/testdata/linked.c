// A library that links the driver.
int cuDevicePrimaryCtxRetain(void **context, int device);
int retain_by_linking(void **context, int device);

int retain_by_linking(void **context, int device) {
    return cuDevicePrimaryCtxRetain(context, device);
}
