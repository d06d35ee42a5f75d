// A user's preload library that stands in front of dlsym, and finds the real one by its version.
#include <dlfcn.h>

#ifdef __x86_64__
#define FIRST_VERSION "GLIBC_2.2.5"
#else
#define FIRST_VERSION "GLIBC_2.17"
#endif

void *dlsym(void *handle, const char *name) {
    void *(*real)(void *, const char *) = dlvsym(RTLD_DEFAULT, "dlsym", FIRST_VERSION);
    return real(handle, name);
}
