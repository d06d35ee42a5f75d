// Preloaded after libgpufence.so, writes the memory requests that reach the real driver to the file
// named by RECORD_TO. trace.h describes the format.
#include "trace.h"
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static void write_line(const char *line, size_t length) {
    int saved_errno = errno;
    const char *path = getenv("RECORD_TO");
    int fd = path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644) : -1;
    if (fd >= 0) {
        if (write(fd, line, length) != (ssize_t)length)
            abort();
        syscall(SYS_close, fd);
    }
    errno = saved_errno;
}

static void put_hex(FILE *out, const void *data, size_t length) {
    const unsigned char *bytes = data;
    while (length > 1 && bytes[length - 1] == 0)
        length--;
    (void)fputs(length ? " " : " 00", out);
    for (size_t i = 0; i < length; i++)
        (void)fprintf(out, "%02x", bytes[i]);
}

static void put_state(FILE *out, unsigned number, const void *body, size_t size) {
    struct nested params = nested_in(number, body);
    unsigned char copy[sizeof(struct rm_heap)];
    memcpy(copy, body, size);
    if (number == RM_ALLOC || number == RM_CONTROL)
        memset(copy + offsetof(struct rm_alloc, params), 0, sizeof(void *));
    put_hex(out, copy, size);
    put_hex(out, params.data, params.size);
}

static int is_about_memory(unsigned number, const struct rm_control *control) {
    static const uint32_t commands[] = {RM_GET_ATTACHED_IDS, RM_GET_ID_INFO,    RM_GET_UUID_FROM_ID,
                                        RM_GET_HANDLE_INFO,  RM_EXPORT_OBJECT,  RM_IMPORT_OBJECT,
                                        RM_EXPORT_OBJECTS,   RM_IMPORT_OBJECTS, RM_FIND_SUBDEVICE,
                                        RM_GET_GID,          RM_FB_GET_INFO,    RM_FB_GET_INFO_V2};
    for (size_t i = 0; number == RM_CONTROL && i < sizeof commands / sizeof commands[0]; i++) {
        if (control->command == commands[i])
            return 1;
    }
    return number == RM_ALLOC || number == RM_FREE || number == RM_DUP || number == RM_HEAP;
}

int ioctl(int fd, unsigned long request, ...) {
    va_list args;
    va_start(args, request);
    void *body = va_arg(args, void *);
    va_end(args);
    unsigned number = _IOC_NR(request);
    size_t size = _IOC_SIZE(request);
    if (_IOC_TYPE(request) != RM_TYPE || !body || size > sizeof(struct rm_heap) ||
        !is_about_memory(number, body))
        return (int)syscall(SYS_ioctl, fd, request, body);

    char *line = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&line, &length);
    if (!out)
        abort();
    (void)fprintf(out, "ioctl %d %x %zu", fd, number, size);
    put_state(out, number, body, size);
    int result = (int)syscall(SYS_ioctl, fd, request, body);
    int saved_errno = errno;
    put_state(out, number, body, size);
    (void)fputc('\n', out);
    (void)fclose(out);
    if (result == 0)
        write_line(line, length);
    free(line);
    errno = saved_errno;
    return result;
}

static int is_control_file(int fd) {
    char link[32];
    char path[256] = "";
    int saved_errno = errno;
    (void)snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    int is = readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/nvidiactl");
    errno = saved_errno;
    return is;
}

int dup(int fd) {
    int twin = (int)syscall(SYS_dup, fd);
    if (twin >= 0 && is_control_file(fd)) {
        char line[32];
        write_line(line, (size_t)snprintf(line, sizeof line, "dup %d %d\n", fd, twin));
    }
    return twin;
}

int close(int fd) {
    if (is_control_file(fd)) {
        char line[32];
        write_line(line, (size_t)snprintf(line, sizeof line, "close %d\n", fd));
    }
    return (int)syscall(SYS_close, fd);
}
