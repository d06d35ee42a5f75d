#include "harness.h"

#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    SKIPPED = 77,
};

static struct {
    const char *name;
    void (*run)(void);
} tests[128];
static unsigned test_count;

struct limits *limits;
struct ledger *ledger;
char region_path[64], ledger_path[80];
static char limits_path[80];
static off_t stderr_read;

void add_test(const char *name, void (*run)(void)) {
    CHECK(test_count < LENGTH(tests));
    tests[test_count].name = name;
    tests[test_count++].run = run;
}

void fail(const char *file, int line, const char *format, ...) {
    va_list args;
    va_start(args, format);
    printf("%s:%d: ", file, line);
    vprintf(format, args);
    va_end(args);
    printf("\n");
    (void)fflush(stdout);
    _exit(1);
}

void check_equal(const char *file, int line, const char *what, uint64_t got, uint64_t want) {
    if (got != want)
        fail(file, line, "%s is %" PRIu64 ", not %" PRIu64, what, got, want);
}

void skip(const char *why) {
    printf("skipped: %s\n", why);
    (void)fflush(stdout);
    _exit(SKIPPED);
}

uint64_t charged(unsigned gpu) {
    return ledger_used((struct ledger_ref){ledger, gpu}) * REGION_PAGE;
}

const char *take_stderr(void) {
    static char text[1 << 16];
    ssize_t length = pread(STDERR_FILENO, text, sizeof text - 1, stderr_read);
    CHECK(length >= 0);
    stderr_read += length;
    text[length] = 0;
    return text;
}

uint64_t next_random(uint64_t *seed) {
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return *seed >> 33;
}

static int status_of(void (*run)(void)) {
    (void)fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        alarm(120); // a hang is a failure
        run();
        exit(0); // so that LeakSanitizer runs
    }
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

void in_child(void (*run)(void)) {
    CHECK_EQUAL(status_of(run), 0);
}

static void *make_file(char *path, size_t room, const char *name, size_t size, const char *magic) {
    (void)snprintf(path, room, "%s/%s", region_path, name);
    int fd = open(path, O_RDWR | O_CREAT | O_EXCL, 0600);
    CHECK(fd >= 0 && ftruncate(fd, (off_t)size) == 0);
    struct region_header *header = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(header != MAP_FAILED && close(fd) == 0);
    *header = (struct region_header){.version = REGION_VERSION, .gpu_count = 2};
    memcpy(header->magic, magic, sizeof header->magic);
    return header;
}

static int run_test(void (*run)(void)) {
    (void)snprintf(region_path, sizeof region_path, "/tmp/gpufence-test-XXXXXX");
    CHECK(mkdtemp(region_path) && setenv(REGION_ENV, region_path, 1) == 0);
    limits = make_file(limits_path, sizeof limits_path, "limits", sizeof *limits, LIMITS_MAGIC);
    ledger = make_file(ledger_path, sizeof ledger_path, "ledger", sizeof *ledger, LEDGER_MAGIC);
    for (unsigned gpu = 0; gpu < 2; gpu++) {
        memset(limits->gpus[gpu].uuid, 0xa0 + (int)gpu, UUID_SIZE);
        limits->gpus[gpu].memory = (64 * MIB) >> gpu;
    }
    FILE *capture = tmpfile();
    CHECK(capture && dup2(fileno(capture), STDERR_FILENO) >= 0 && fclose(capture) == 0);
    stderr_read = 0;

    int status = status_of(run);
    if (status != 0)
        (void)fputs(take_stderr(), stdout);
    munmap(limits, sizeof *limits);
    munmap(ledger, sizeof *ledger);
    unlink(limits_path);
    unlink(ledger_path);
    CHECK(rmdir(region_path) == 0);
    return status;
}

// An argument selects the tests whose names start with it.
int main(int argc, char **argv) {
    unsigned passed = 0;
    unsigned failed = 0;
    unsigned skipped = 0;
    for (unsigned i = 0; i < test_count; i++) {
        if (argc > 1 && strncmp(tests[i].name, argv[1], strlen(argv[1])) != 0)
            continue;
        int status = run_test(tests[i].run);
        passed += status == 0;
        skipped += status == SKIPPED;
        if (status != 0 && status != SKIPPED) {
            printf("FAIL %s, status %d\n", tests[i].name, status);
            failed++;
        }
    }
    printf("%u passed, %u failed, %u skipped\n", passed, failed, skipped);
    return failed > 0 || passed == 0;
}
