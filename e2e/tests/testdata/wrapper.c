// A user's own preload library. It forwards ioctl and getpagesize by RTLD_NEXT, on every call.
#include <dlfcn.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <unistd.h>

static atomic_int ioctls;

int wrapped_ioctls(void);
int wrapped_ioctls(void) {
    return ioctls;
}

int ioctl(int fd, unsigned long request, ...) {
    va_list args;
    va_start(args, request);
    void *arg = va_arg(args, void *);
    va_end(args);
    ioctls++;
    return ((int (*)(int, unsigned long, ...))dlsym(RTLD_NEXT, "ioctl"))(fd, request, arg);
}

int getpagesize(void) {
    return ((int (*)(void))dlsym(RTLD_NEXT, "getpagesize"))() + 1;
}
