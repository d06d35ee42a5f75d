// Stands where the kernel driver would. A seccomp filter turns each ioctl of the driver's type into
// SIGSYS, whose handler has the simulator answer it. So requests pass through libc and every
// preload library exactly as real ones do, in any load order, with no root and no environment.
#include "sim.h"
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <ucontext.h>
#include <unistd.h>

#ifdef __x86_64__
#define ARG(context, n) ((context)->uc_mcontext.gregs[(int[]){REG_RDI, REG_RSI, REG_RDX}[n]])
#define RESULT(context) ((context)->uc_mcontext.gregs[REG_RAX])
#else
#define ARG(context, n) ((context)->uc_mcontext.regs[n])
#define RESULT(context) ((context)->uc_mcontext.regs[0])
#endif

// Newer than the headers of glibc 2.17.
enum {
    OFD_SETLK = 37,
    SET_MODE_FILTER = 1,
    ALL_THREADS = 1,
#ifdef __x86_64__
    NR_SECCOMP = 317,
    NR_GETRANDOM = 318,
#else
    NR_SECCOMP = 277,
    NR_GETRANDOM = 278,
#endif
};

static struct sockaddr_un server = {.sun_family = AF_UNIX};
static char control_path[PATH_MAX];
static struct stat control_file;
static bool trapping;

// Each opening of the control file is known by its position in the file, and holds a lock on the
// byte there, which tells the simulator of its last close. Returns 0 for any other file.
static uint64_t file_id(int fd) {
    struct stat st;
    if (syscall(SYS_fstat, fd, &st) != 0 || st.st_dev != control_file.st_dev ||
        st.st_ino != control_file.st_ino)
        return 0;
    off_t id = lseek(fd, 0, SEEK_CUR);
    while (id == 0) {
        uint64_t random = 0;
        syscall(NR_GETRANDOM, &random, sizeof random, 0);
        struct flock lock = {.l_type = F_WRLCK, .l_start = (off_t)(random >> 24), .l_len = 1};
        if (syscall(SYS_fcntl, fd, OFD_SETLK, &lock) == 0)
            id = lseek(fd, lock.l_start, SEEK_SET);
        else if (errno != EAGAIN)
            return 0;
    }
    return id > 0 ? (uint64_t)id : 0;
}

// Linux looks for a message and then for the connection's end, with no lock between the two. So it
// can report the end when the simulator has just answered and closed. A second read has the answer.
static bool receive(long conn, struct msghdr *message) {
    long size = syscall(SYS_recvmsg, conn, message, 0);
    if (size == 0)
        size = syscall(SYS_recvmsg, conn, message, 0);
    return size > 0;
}

static long exchange(struct iovec *parts, size_t count) {
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    long conn = syscall(SYS_socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    long result = -EIO;
    if (conn >= 0 && syscall(SYS_connect, conn, &server, sizeof server) == 0 &&
        syscall(SYS_sendmsg, conn, &message, MSG_NOSIGNAL) > 0)
        result = receive(conn, &message) ? 0 : -EINVAL;
    syscall(SYS_close, conn);
    return result;
}

static long serve(int fd, uint32_t request, void *body) {
    struct {
        uint32_t number, size;
        uint64_t file, other_file;
    } header = {_IOC_NR(request), _IOC_SIZE(request), file_id(fd), 0};
    if (!header.file)
        return -ENOTTY;
    if (body && header.number == RM_WRAPPED && header.size == sizeof(struct rm_wrapped)) {
        const struct rm_wrapped *wrapped = body;
        header.number = wrapped->number;
        header.size = wrapped->size;
        body = wrapped->arg;
    }
    if (!body)
        return -EFAULT;
    struct nested params = {0};
    if (header.size >= sizeof(struct rm_control))
        params = nested_in(header.number, body);
    const struct rm_control *control = body;
    if (header.number == RM_CONTROL && params.size >= sizeof(int) &&
        (control->command == RM_EXPORT_OBJECTS || control->command == RM_IMPORT_OBJECTS))
        header.other_file = file_id(*(int *)params.data);
    struct iovec parts[] = {
        {&header, sizeof header}, {body, header.size}, {params.data, params.size}};
    return exchange(parts, 3);
}

static void on_trap(int signal, siginfo_t *info, void *raw) {
    (void)signal, (void)info;
    ucontext_t *context = raw;
    int saved_errno = errno;
    RESULT(context) = (__typeof__(RESULT(context)))serve(
        (int)ARG(context, 0), (uint32_t)ARG(context, 1), (void *)ARG(context, 2));
    errno = saved_errno;
}

static bool start_trapping(void) {
    Dl_info self;
    if (!dladdr((void *)on_trap, &self) || !strrchr(self.dli_fname, '/'))
        return false;
    int dir = (int)(strrchr(self.dli_fname, '/') - self.dli_fname);
    (void)snprintf(server.sun_path, sizeof server.sun_path, "%.*s/simgpu/socket", dir,
                   self.dli_fname);
    (void)snprintf(control_path, sizeof control_path, "%.*s/simgpu/nvidiactl", dir, self.dli_fname);

    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ioctl, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, 0xff00),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, RM_TYPE << 8, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof steps[0], steps};
    // As in the kernel, no other signal interrupts a request.
    struct sigaction action = {.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigfillset(&action.sa_mask);
    if (syscall(SYS_newfstatat, AT_FDCWD, control_path, &control_file, 0) != 0 ||
        sigaction(SIGSYS, &action, NULL) != 0)
        return false;
    return syscall(NR_SECCOMP, SET_MODE_FILTER, ALL_THREADS, &filter) == 0 ||
           (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
            syscall(NR_SECCOMP, SET_MODE_FILTER, ALL_THREADS, &filter) == 0);
}

int kernel_open(void) {
    if (!trapping && !start_trapping())
        return -1;
    trapping = true;
    return open(control_path, O_RDWR | O_CLOEXEC);
}
