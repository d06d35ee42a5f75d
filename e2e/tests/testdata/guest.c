// Prints what a preloaded library must leave as it is. Given an argument, it first overruns a
// buffer.
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

static void *sum_page_sizes(void *sum) {
    int (*volatile page_size)(void) = getpagesize;
    for (int i = 0; i < 1000; i++)
        *(long *)sum += page_size();
    return NULL;
}

int main(int argc, char **argv) {
    (void)argv;
    printf("errno at start %d\n", errno);
    char *volatile buffer = malloc(1);
    buffer[argc - 1] = 0;
    free(buffer);

    printf("pending dlerror %d\n", dlerror() != NULL);
    printf("dlopen %d\n", dlopen("/no/such/library", RTLD_NOW) != NULL);
    int fd = open("/dev/null", O_RDONLY);
    int unread = 0;
    int result = ioctl(fd, FIONREAD, &unread);
    printf("first descriptor %d, ioctl %d, errno %d\n", fd, result, errno);
    result = close(fd);
    printf("close %d, errno %d, dlerror %s\n", result, errno, dlerror());
    printf("umask %o\n", umask(0));
    for (int signal = 1; signal < SIGSYS; signal++) {
        struct sigaction action = {0};
        sigaction(signal, NULL, &action);
        printf("%d", action.sa_handler == SIG_DFL);
    }

    pthread_t threads[4];
    long sums[4] = {0};
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, sum_page_sizes, &sums[i]);
    for (int i = 0; i < 4; i++) {
        pthread_join(threads[i], NULL);
        printf("\npage size %ld", sums[i] / 1000);
    }
    return 0;
}
