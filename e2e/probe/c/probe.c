// The program that tests put inside a fence. It connects to the socket named by its argument and
// calls whichever library functions it is told to, so that scenarios can be written in Go and need
// no CUDA toolkit. Each request and each answer is one line:
//
//   sym LIBRARY NAME          the address that dlopen and dlsym give, or 0
//   put HEX                   the address of a copy of the bytes
//   get ADDRESS LENGTH        the bytes there
//   call CALL                 the result, then what was stored through each &
//   time COUNT CALL | CALL    nanoseconds for COUNT rounds, then how often each call was not 0
//   fork                      the child's PID; the child connects on its own
//
// A CALL is an address and its arguments: numbers, & for a pointer to a fresh word, or *N for the
// value of the line's Nth such word. The probe exits when the socket closes.
#include <dlfcn.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_ARGS = 16, // the first six go in registers on x86-64, and the first eight on arm64
    MAX_CALLS = 8,
};

typedef uint64_t u64;
typedef u64 function(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64,
                     u64);

struct call {
    function *address;
    u64 constants[MAX_ARGS];
    const u64 *args[MAX_ARGS];
};

static const char *socket_path;
static FILE *requests, *answers;
static u64 outputs[MAX_ARGS];
static int output_count;

static _Noreturn void die(const char *what) {
    perror(what);
    _exit(2);
}

static void connect_to_test(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, "%s", socket_path);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address) != 0)
        die(socket_path);
    requests = fdopen(fd, "r");
    answers = fdopen(fd, "w");
    if (!requests || !answers)
        die("fdopen");
}

static const char *word(void) {
    const char *next = strtok(NULL, " \n");
    return next ? next : "";
}

static u64 number(void) {
    return strtoull(word(), NULL, 0);
}

// Returns whether another call follows.
static int parse_call(struct call *call) {
    *call = (struct call){.address = (function *)number()};
    for (int i = 0; i < MAX_ARGS; i++)
        call->args[i] = &call->constants[i];
    const char *arg = word();
    for (int i = 0; *arg && *arg != '|' && i < MAX_ARGS; i++, arg = word()) {
        if (*arg == '&' && output_count < MAX_ARGS) {
            outputs[output_count] = 0;
            call->constants[i] = (u64)&outputs[output_count++];
        } else if (*arg == '*') {
            call->args[i] = &outputs[strtoul(arg + 1, NULL, 10) % MAX_ARGS];
        } else {
            call->constants[i] = strtoull(arg, NULL, 0);
        }
    }
    return *arg == '|';
}

static u64 invoke(const struct call *call) {
    const u64 *const *a = call->args;
    return call->address(*a[0], *a[1], *a[2], *a[3], *a[4], *a[5], *a[6], *a[7], *a[8], *a[9],
                         *a[10], *a[11], *a[12], *a[13], *a[14], *a[15]);
}

static void answer(u64 value) {
    (void)fprintf(answers, "%" PRIu64 " ", value);
}

static void do_sym(void) {
    const char *name = word();
    void *library = strcmp(name, "-") == 0 ? dlopen(NULL, RTLD_NOW) : dlopen(name, RTLD_NOW);
    answer(library ? (u64)dlsym(library, word()) : 0);
}

static void do_put(void) {
    const char *hex = word();
    size_t length = strlen(hex) / 2;
    unsigned char *bytes = calloc(1, length + 1);
    if (!bytes)
        die("put");
    for (size_t i = 0; i < length; i++)
        bytes[i] = (unsigned char)strtoul((char[]){hex[2 * i], hex[2 * i + 1], 0}, NULL, 16);
    answer((u64)bytes); // NOLINT(clang-analyzer-unix.Malloc): the test owns it now
}

static void do_get(void) {
    const unsigned char *bytes = (const unsigned char *)number();
    for (u64 i = 0, length = number(); i < length; i++)
        (void)fprintf(answers, "%02x", bytes[i]);
}

static void do_call(void) {
    struct call call;
    parse_call(&call);
    answer(invoke(&call));
    for (int i = 0; i < output_count; i++)
        answer(outputs[i]);
}

static u64 now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (u64)t.tv_sec * 1000000000 + (u64)t.tv_nsec;
}

static void do_time(void) {
    u64 rounds = number();
    struct call calls[MAX_CALLS];
    u64 nonzero[MAX_CALLS] = {0};
    int count = 0;
    while (parse_call(&calls[count++]) && count < MAX_CALLS) {
    }
    u64 start = now();
    for (u64 round = 0; round < rounds; round++) {
        for (int i = 0; i < count; i++)
            nonzero[i] += (uint32_t)invoke(&calls[i]) != 0;
    }
    answer(now() - start);
    for (int i = 0; i < count; i++)
        answer(nonzero[i]);
}

static void do_fork(void) {
    (void)signal(SIGCHLD, SIG_IGN);
    pid_t child = fork();
    if (child == 0) {
        close(fileno(requests));
        connect_to_test(); // the line break that follows is the child's greeting
    } else {
        answer((u64)child);
    }
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*run)(void);
    } commands[] = {{"sym", do_sym},   {"put", do_put},   {"get", do_get},
                    {"call", do_call}, {"time", do_time}, {"fork", do_fork}};
    if (argc != 2) {
        (void)fputs("usage: probe SOCKET\n", stderr);
        return 2;
    }
    socket_path = argv[1];
    connect_to_test();
    char *line = NULL;
    size_t capacity = 0;
    while (fputc('\n', answers) != EOF && fflush(answers) == 0 &&
           getline(&line, &capacity, requests) > 0) {
        const char *name = strtok(line, " \n");
        output_count = 0;
        for (size_t i = 0; name && i < sizeof commands / sizeof commands[0]; i++) {
            if (strcmp(name, commands[i].name) == 0)
                commands[i].run();
        }
    }
    free(line);
    return 0;
}
