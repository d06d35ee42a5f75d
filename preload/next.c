#include "next.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

// Before glibc 2.34 dlsym is in libdl, which would slow every process's start if we linked it. A
// program without libdl gets the plain system calls.
#pragma weak dlsym

typedef int ioctl_fn(int, unsigned long, ...);
typedef int close_fn(int);

static _Atomic(ioctl_fn *) found_ioctl;
static _Atomic(close_fn *) found_close;

// At load, since dlsym later would erase a pending dlerror and is unsafe in a signal handler.
// Another library's constructor can call us earlier, and also gets the system calls.
__attribute__((constructor)) static void find_next(void) {
    if (dlsym) {
        found_ioctl = (ioctl_fn *)dlsym(RTLD_NEXT, "ioctl");
        found_close = (close_fn *)dlsym(RTLD_NEXT, "close");
    }
}

int next_ioctl(int fd, unsigned long request, void *arg) {
    ioctl_fn *next = found_ioctl;
    return next ? next(fd, request, arg) : (int)syscall(SYS_ioctl, fd, request, arg);
}

int next_close(int fd) {
    close_fn *next = found_close;
    return next ? next(fd) : (int)syscall(SYS_close, fd);
}
