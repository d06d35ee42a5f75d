// Forks while another thread is in the gate. Its fork handler, older than the library's, closes
// every descriptor in the child. Prints how many children hung.
#include <pthread.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemGetInfo_v2(size_t *free, size_t *total);

static void close_all(void) {
    alarm(10);
    for (int fd = 3; fd < 32; fd++)
        close(fd);
}

static void *measure(void *context) {
    size_t free = 0;
    size_t total = 0;
    cuCtxSetCurrent(context);
    while (cuMemGetInfo_v2(&free, &total) == 0) {
    }
    return NULL;
}

int main(void) {
    void *context = NULL;
    pthread_t thread;
    if (pthread_atfork(NULL, NULL, close_all) || cuInit(0) ||
        cuDevicePrimaryCtxRetain(&context, 0) || pthread_create(&thread, NULL, measure, context))
        return 1;
    int status = 0;
    for (int i = 0; i < 500 && status == 0; i++) {
        if (fork() == 0)
            _exit(0);
        wait(&status);
    }
    printf("%d hung\n", status != 0);
    (void)fflush(stdout);
    _exit(0);
}
