#include "compute/neighbours.h"

#include "os/log.h"
#include "os/minmax.h"
#include "os/sys.h"
#include "region/attach.h"
#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define READ_IDLE_EVERY (10 * MILLISECOND) // reading a neighbour takes about 1 us
#define LONG_IDLE (30 * SECOND) // longer than any time between two fetches of the readings

struct terms terms_of(const struct limits *limits, unsigned gpu) {
    uint64_t share = min(limits->gpus[gpu].compute, WHOLE);
    return (struct terms){
        .share = share,
        .lend = limits->lend != 0,
        .priority = share != 0 && limits->gpus[gpu].priority != 0,
        .audit = limits->audit != 0,
    };
}

// A scan of one GPU's directory. It is on the heap, because a launching thread's stack may be
// small.
struct scan {
    int dir;
    bool complete;
    struct limits limits;
    _Alignas(struct dirent64) char entries[4096];
};

// A file that has gone, or that this process may not read, is no neighbour's.
static bool is_lasting(int error) {
    return error == ENOENT || error == EACCES || error == EPERM || error == ENOTDIR;
}

// A lease that the file's owner holds would block a plain open.
static int open_in(struct scan *scan, const char *name) {
    int fd = sys_open_at(scan->dir, name, O_RDONLY | O_NONBLOCK);
    if (fd < 0 && !is_lasting(errno))
        scan->complete = false;
    return fd;
}

// Fills in a neighbour from a file of the directory. Returns false if that is no neighbour's
// limits.
static bool read_limits(struct scan *scan, const char *name, const struct limits *own, unsigned gpu,
                        struct neighbour *neighbour) {
    const char *suffix = strchr(name, '.');
    int fd = suffix && strcmp(suffix, LIMITS_SUFFIX) == 0 ? open_in(scan, name) : -1;
    if (fd < 0)
        return false;
    const struct limits *limits = &scan->limits;
    bool whole = sys_pread(fd, &scan->limits, sizeof scan->limits, 0);
    sys_close(fd);
    if (!whole || limits->header.version != REGION_VERSION || limits->id == own->id)
        return false;
    for (unsigned i = 0; i < min(limits->header.gpu_count, REGION_GPUS); i++) {
        if (memcmp(limits->gpus[i].uuid, own->gpus[gpu].uuid, UUID_SIZE) != 0)
            continue;
        *neighbour = (struct neighbour){
            .id = limits->id,
            .offset = (off_t)(i * sizeof(struct gpu_activity)),
        };
        if (!limits->audit) // an audit has no effect on anybody
            neighbour->terms = terms_of(limits, i);
        return true;
    }
    return false;
}

typedef void visitor(struct scan *scan, struct neighbour *neighbour, void *data);

static bool for_each(const struct limits *own, unsigned gpu, visitor *visit, void *data) {
    char name[64];
    (void)snprintf(name, sizeof name, NEIGHBOURS_DIR "/%s", uuid_text(own->gpus[gpu].uuid).s);
    int dir = region_open(name, O_RDONLY | O_DIRECTORY);
    if (dir < 0)
        return is_lasting(errno);
    struct scan *scan = malloc(sizeof *scan);
    if (!scan) {
        sys_close(dir);
        return false;
    }
    scan->dir = dir;
    scan->complete = true;
    long size = 0;
    do {
        size = syscall(SYS_getdents64, dir, scan->entries, sizeof scan->entries);
        for (long at = 0; at < size;) {
            const struct dirent64 *entry = (const struct dirent64 *)(scan->entries + at);
            struct neighbour neighbour;
            if (read_limits(scan, entry->d_name, own, gpu, &neighbour))
                visit(scan, &neighbour, data);
            at += entry->d_reclen;
        }
    } while (size > 0);
    bool complete = scan->complete && size == 0;
    free(scan);
    sys_close(dir);
    return complete;
}

static void note_share(struct scan *scan, struct neighbour *neighbour, void *data) {
    (void)scan;
    *(bool *)data |= neighbour->terms.share != 0;
}

bool neighbours_find_share(const struct limits *own, unsigned gpu, bool *has_share) {
    return for_each(own, gpu, note_share, has_share);
}

static void add(struct scan *scan, struct neighbour *neighbour, void *data) {
    struct neighbours *neighbours = data;
    if (neighbours->count == MAX_NEIGHBOURS)
        return;
    char name[40];
    (void)snprintf(name, sizeof name, "%016" PRIx64 ACTIVITY_SUFFIX, neighbour->id);
    struct stat st;
    neighbour->fd = open_in(scan, name);
    if (neighbour->fd >= 0 && sys_fstat(neighbour->fd, &st))
        neighbour->inode = st.st_ino;
    neighbours->list[neighbours->count++] = *neighbour;
}

// The program may have closed a descriptor of ours, and have another file under its number now.
static void close_all(struct neighbours *neighbours) {
    for (unsigned i = 0; i < neighbours->count; i++) {
        const struct neighbour *neighbour = &neighbours->list[i];
        struct stat st;
        if (sys_fstat(neighbour->fd, &st) && st.st_ino == neighbour->inode)
            sys_close(neighbour->fd);
    }
}

bool neighbours_list(struct neighbours *neighbours, const struct limits *own, unsigned gpu) {
    struct neighbours *found = calloc(1, sizeof *found);
    if (!found)
        return false;
    bool complete = for_each(own, gpu, add, found);
    for (struct neighbour *next = found->list; next < found->list + found->count; next++) {
        for (unsigned i = 0; i < neighbours->count; i++) {
            if (neighbours->list[i].id == next->id) {
                next->activity = neighbours->list[i].activity;
                next->history = neighbours->list[i].history;
            }
        }
    }
    found->totals = neighbours->totals;
    close_all(neighbours);
    *neighbours = *found;
    free(found);
    return complete;
}

// Returns false if the activity could not be read.
static bool read_activity(struct neighbour *neighbour, uint64_t now) {
    bool is_idle = neighbour->activity.recent == 0 && !neighbour->terms.priority;
    if (is_idle && now < neighbour->read_at + READ_IDLE_EVERY)
        return true;
    struct gpu_activity copy;
    bool is_whole = sys_pread(neighbour->fd, &copy, sizeof copy, neighbour->offset);
    neighbour->activity =
        is_whole ? activity_summarize(&copy, -1, now) : (struct activity_summary){0};
    neighbour->read_at = now;
    return is_whole;
}

// Figures that come without a sign of life are garbage, or by another time namespace's clock. They
// would hide that the neighbour's work is unknown.
static void add_to_totals(struct neighbour_totals *totals, const struct neighbour *neighbour,
                          uint64_t now) {
    const struct activity_summary *activity = &neighbour->activity;
    if (activity->seen_at == 0)
        return;
    if (activity->seen_at + LONG_IDLE > now) {
        totals->in_flight += activity->in_flight;
        totals->members += neighbour->id;
    }
    totals->charged += activity->charged;
    totals->work_until = max(totals->work_until, activity->work_until);
}

bool neighbours_read(struct neighbours *neighbours, struct contention *contention, uint64_t elapsed,
                     uint64_t now) {
    bool complete = true;
    neighbours->totals = (struct neighbour_totals){.work_until = neighbours->totals.work_until};
    for (unsigned i = 0; i < neighbours->count; i++) {
        struct neighbour *neighbour = &neighbours->list[i];
        const struct activity_summary *activity = &neighbour->activity;
        complete &= read_activity(neighbour, now);
        activity_add_contention(contention, activity, &neighbour->history.in_flight, elapsed);
        add_to_totals(&neighbours->totals, neighbour, now);
    }
    return complete;
}
