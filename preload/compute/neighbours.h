// The other fences on one GPU. The host links each fence's limits and activity into a directory
// that all can read. The activity is read with pread, because its owner could truncate a mapped
// file.
#pragma once

#include "compute/activity.h"
#include <sys/types.h>

enum {
    MAX_NEIGHBOURS = 64, // each takes a descriptor; any more count as unknown processes
};

// What this process remembers of a neighbour.
struct history {
    uint64_t in_flight;     // how much of its time in flight we have counted
    uint64_t paid_until;    // the time that we have yielded to it is within its due by then
    uint64_t yielded_until; // how far that counts
    // How much later than it said its work will end, because others have launched since; and its
    // `seen_at`, the others' charges and the time when that was worked out.
    uint64_t delay, seen_at, others_charged, looked_at;
    // Of a service with priority: when its latest request began and ended, and a usual one's
    // length.
    uint64_t request_began, request_ended, usual_request;
};

struct neighbour {
    uint64_t id;
    struct terms terms;
    struct activity_summary activity;
    struct history history;
    uint64_t read_at;
    int fd;
    ino_t inode;
    off_t offset;
};

struct neighbour_totals {
    uint64_t in_flight, charged; // the sums of theirs
    uint64_t members;            // changes when a neighbour enters the first sum or leaves it
    uint64_t work_until;         // the latest that any has had
};

struct neighbours {
    unsigned count;
    struct neighbour_totals totals;
    struct neighbour list[MAX_NEIGHBOURS];
};

struct terms terms_of(const struct limits *limits, unsigned gpu);

// These two return false if the directory is there but could not be read in full.
bool neighbours_find_share(const struct limits *own, unsigned gpu, bool *has_share);
bool neighbours_list(struct neighbours *neighbours, const struct limits *own, unsigned gpu);

// Reads every neighbour's activity, and adds it to `contention`. `elapsed` is the time since the
// last reading. Returns false if one could not be read, as after the program closed our descriptor.
bool neighbours_read(struct neighbours *neighbours, struct contention *contention, uint64_t elapsed,
                     uint64_t now);
