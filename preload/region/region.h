// The layout of a container's region files. docs/region.md explains it, and a test in
// internal/region holds the Go side to these definitions.
#pragma once

#include <stdint.h>

#define REGION_DIR "/.gpufence"
#define REGION_ENV "GPUFENCE_REGION"
#define ACTIVITY_FILE "activity"
#define NEIGHBOURS_DIR "neighbours"
#define GENERATION_FILE "generation"
#define LIMITS_SUFFIX ".limits"
#define ACTIVITY_SUFFIX ".activity"
#define LIMITS_MAGIC "GPUFLIMS"
#define LEDGER_MAGIC "GPUFLEDG"

enum {
    REGION_VERSION = 1,
    REGION_GPUS = 32, // the most that the driver attaches
    REGION_SLOTS = 1024,
    // The ledger counts pages. In bytes, a busy allocator would overflow `head` within a day.
    REGION_PAGE = 4096,
    HEAD_SLOT_BITS = 10,
    UUID_SIZE = 16,
    ACTIVITY_SIZE = 512, // of one GPU's part of the activity file
    ACTIVITY_PROCESSES = 29,
    USAGE_BITS = 24,
    USAGE_TICK_SHIFT = 14,
};

enum managed_policy {
    MANAGED_CHARGE,
    MANAGED_ALLOW,
    MANAGED_DENY,
};

typedef _Atomic uint64_t word;

struct region_header {
    char magic[8];
    uint32_t version;
    uint32_t gpu_count;
};

struct gpu_limits {
    uint8_t uuid[UUID_SIZE];
    word memory;   // bytes; 2^62 is no limit
    word compute;  // thousandths of the GPU's time; 0 is no cap
    word priority; // not 0: neighbours yield to the container, within its share
    word reserved[3];
};

struct limits {
    struct region_header header;
    word audit;   // not 0: count and report, but refuse and rewrite nothing
    word managed; // an enum managed_policy
    word lend;    // not 0: a share may use time that nobody else wants
    word id;      // names its files in the neighbours' directory; 0 if they are not there
    word reserved[2];
    struct gpu_limits gpus[REGION_GPUS];
    word reserved_tail[248];
};

// One process's pages on one GPU. It holds granted - released; neither counter ever falls.
struct account {
    word granted;
    word released;
    word context; // of what it holds, these parts are not plain buffers
    word managed;
};

enum blindness {
    BLIND_UNTIMED = 1,   // launches could not be timed
    BLIND_UNSAMPLED = 2, // the card's utilisation could not be read
    BLIND_UNNAMED = 4,   // the readings do not say which work is ours, and some seems not to be
};

// The cap that a container's processes share on one GPU. Times are in nanoseconds, and instants are
// CLOCK_MONOTONIC's. All zero is a valid start, here and in the structures that follow.
struct pace {
    word gpu_time;   // in nanoseconds, like every time here
    word throttled;  // how long launches waited for the share, added up
    word blind;      // enum blindness
    word paid_until; // the work launched so far is within the share from this instant on
    // The first release's library keeps its state here, and may be running in the same region.
    word first_release[12];
};

// How the container fares among its neighbours.
struct sharing {
    word yielded;    // how long launches were held back for neighbours, added up
    word yielded_to; // the `id` of the latest such neighbour
    word entitled;   // the thousandths of the GPU that it was owed at its latest launch
    word crowded_at; // when a process that cannot yield last kept it below that

    // The host does not read the rest, nor any of `struct calibration`.
    word rate;   // the thousandths of the GPU at which paid_until was worked out
    word loan;   // thousandths on top of the share, under lend
    word refund; // what gpu_time, which never falls, has counted too much
    word reserved;
};

// The state of compute/calibration.c.
struct calibration {
    word unknown;  // thousandths of the time in which a process that publishes nothing has work
    word scale;    // in thousandths; 0 stands for 1000
    word extra;    // what each launch takes beyond its estimate
    word cost;     // signed: the estimated cost of the work done since the last update
    word launches; // since the last update
    word streams;  // a bit for each stream that has had a launch since the last update
    word claimed_at, updated_at, last_reading;
    word own_in_flight_mark, in_flight_mark, charged_mark, neighbours_mark; // at the last update
    word recent_busy, recent_cost, recent_launches, recent_neighbours;
    word uncharged; // signed: the GPU's busy time while the container was alone, less its charges
    word names_us;  // a reading has had the PID of one of the container's processes
    word was_shared;
    word began_busy;   // the next reading holds work from before the launches were counted
    word unread;       // the cost of the work that was too recent for the last update's readings
    word members_mark; // which neighbours' figures were in the sums at the last update
    word reserved[1];
};

struct process_activity {
    word seen_at;    // when it last launched, or saw its work still running
    word busy_until; // when it expects its work to end
};

// What a container tells its neighbours about one GPU. The activity file has one for each GPU, in
// the order of limits.gpus.
struct gpu_activity {
    // Recent GPU time in microseconds, in the low USAGE_BITS. Above them is the instant to which it
    // has been faded, >> USAGE_TICK_SHIFT.
    word usage;
    word charged;     // all of its GPU time
    word in_flight;   // the time that its processes have had work, up to their busy_until, added up
    word unused_turn; // thousandths of a time slice that they leave unused, on average
    word capped_at;   // when it last waited for its cap
    word turn_until;  // until when it wants its turns among the fences beside a priority
    struct process_activity processes[ACTIVITY_PROCESSES]; // by slot, modulo their number
};

_Static_assert(sizeof(struct gpu_activity) == ACTIVITY_SIZE, "the host makes the file");

enum cause {
    CAUSE_LIMIT,
    CAUSE_CARD_FULL,
    CAUSE_POLICY,
};

struct gpu_ledger {
    word head; // the latest reservation: its slot's new `granted` << HEAD_SLOT_BITS | the slot
    word peak;
    word refusals;
    word last_refused;
    word reclaimed;  // from processes that ended
    word card_full;  // allocations within the limit that the driver refused
    word last_cause; // of last_refused: an enum cause
    word reserved;
    struct pace pace;
    struct sharing sharing;
    struct calibration calibration;
    struct gpu_activity activity; // used only in a region that has no activity file
    word reserved_tail[392];
    struct account accounts[REGION_SLOTS];
};

struct slot {
    word pid;             // as the process sees it; for people, never for liveness
    word earlier_pids[3]; // the driver's readings name processes for a while after their end
};

struct ledger {
    struct region_header header;
    word slots_used; // no slot at or above this was ever claimed
    word claims;     // how many processes have taken a slot
    word reserved[508];
    struct slot slots[REGION_SLOTS];
    struct gpu_ledger gpus[REGION_GPUS]; // in the order of limits.gpus
};
