#include "lock.h"

#include "contexts.h"
#include "files.h"
#include "lanes.h"
#include "objects.h"
#include "report.h"
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

// What pthread_atfork calls. Before glibc 2.28 pthread_atfork itself needs libpthread.
extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *)
    __attribute__((weak));

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static atomic_int owner; // the process whose books these are

static void before_fork(void) {
    LOCKED;
    budget_before_fork();
}

// A child starts with empty books, so it does not matter what state the fork caught them in.
static void after_fork(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    owner = 0;
    objects_after_fork();
    files_after_fork();
    contexts_after_fork();
    lanes_after_fork();
    budget_after_fork();
    report_after_fork();
}

int lock_books(void) {
    static atomic_bool fork_handled; // threads that race here register twice, which is harmless
    int saved_errno = errno;
    if (!atomic_load(&fork_handled) && __register_atfork)
        atomic_store(&fork_handled, __register_atfork(before_fork, NULL, after_fork, NULL) == 0);
    pthread_mutex_lock(&mutex);
    if (!owner)
        owner = getpid();
    return saved_errno;
}

bool lock_is_inherited(void) {
    return owner != getpid();
}

void unlock_books(const int *saved_errno) {
    pthread_mutex_unlock(&mutex);
    errno = *saved_errno;
}
