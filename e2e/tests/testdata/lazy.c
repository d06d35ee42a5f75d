// Stands in for the driver and loads it on first use, as some frameworks' stubs do.
#include <dlfcn.h>
#include <stddef.h>

int cuMemAllocManaged(void *address, size_t bytes, unsigned flags);
int cuMemAllocManaged(void *address, size_t bytes, unsigned flags) {
    int (*real)(void *, size_t, unsigned) =
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemAllocManaged");
    return real(address, 2 * bytes, flags); // so that a test can tell it was called
}
