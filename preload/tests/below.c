// A shared library, so that the gate finds this ioctl by RTLD_NEXT as it finds libc's.
#include <stdarg.h>

int (*below_the_gate)(int fd, unsigned long request, void *arg);

int ioctl(int fd, unsigned long request, ...);
int ioctl(int fd, unsigned long request, ...) {
    va_list args;
    va_start(args, request);
    void *arg = va_arg(args, void *);
    va_end(args);
    return below_the_gate(fd, request, arg);
}
