#include "contexts.h"

#include "hooks.h"
#include "lock.h"
#include "objects.h"
#include "rm.h"
#include <stdatomic.h>
#include <string.h>

// The records share the table of driver objects, under keys that no driver handle can have. An
// explicit context is a root. Any other is, or is part of, its device's primary context, and hangs
// from a root for that. Managed allocations hang from their context.
enum space {
    PRIMARY = 1,
    CONTEXT,
    MANAGED,
};

#define KEY(space, address) (uint64_t)(space) << 32 | (uint64_t)(address) >> 32, (uint32_t)(address)

#define ASK(...) (DRIVER(__VA_ARGS__) == CUDA_SUCCESS)

static _Thread_local bool making __attribute__((tls_model("initial-exec")));
static unsigned retains[RM_MAX_GPUS];
static atomic_bool has_managed;
static _Atomic uint64_t generation; // changes whenever a context may have begun or ended

bool contexts_making_one(void) {
    return making;
}

void contexts_after_fork(void) {
    memset(retains, 0, sizeof retains);
    has_managed = false;
}

// Pointers are reused. Before CUDA 12 this gives 0, and each record stands for one generation of
// its pointer, which the hooks below end.
static uint64_t id_of(uintptr_t context) {
    uint64_t id = 0;
    return ASK(cuCtxGetId, context, &id, 0) ? id : 0;
}

uint64_t contexts_identify(uintptr_t context) {
    uint64_t id = 0;
    int status = DRIVER(cuCtxGetId, context, &id, 0);
    if (status == CUDA_NOT_INITIALIZED) // the driver lacks the function
        return ~generation;
    return status == CUDA_SUCCESS ? id : UNKNOWN_CONTEXT;
}

static int make(const struct cuda_call *call) {
    making = true;
    int result = call_driver(call);
    making = false;
    generation++;
    return result;
}

// A record leaves the table before the driver is called: afterwards its key may be someone else's.
struct taken {
    struct object *record;
    uint64_t parent_client;
    uint32_t parent_id;
};

static struct taken take(enum space space, uintptr_t address) {
    LOCKED;
    struct taken taken = {.record = objects_find(KEY(space, address))};
    if (taken.record) {
        const struct object *parent = taken.record->parent;
        taken.parent_client = parent ? parent->client : 0;
        taken.parent_id = parent ? parent->id : 0;
        objects_detach(taken.record);
    }
    return taken;
}

// Ends a record and its charges, with no call to the driver, or else puts it back.
static void finish(struct taken taken, bool ended) {
    if (!taken.record)
        return;
    LOCKED;
    struct object *parent = objects_find(taken.parent_client, taken.parent_id);
    if (ended || (taken.parent_client && !parent) || !objects_attach(taken.record, parent))
        objects_destroy(taken.record);
}

static int end(const struct cuda_call *call, enum space space, uintptr_t address) {
    struct taken taken = take(space, address);
    int result = call_driver(call);
    generation += space != MANAGED;
    finish(taken, result == CUDA_SUCCESS);
    return result;
}

// Returns the count after the change.
static unsigned count_retain(unsigned device, int change) {
    LOCKED;
    if (device >= RM_MAX_GPUS)
        return 0;
    if (change > 0 || retains[device] > 0)
        retains[device] += (unsigned)change;
    return retains[device];
}

int hook_retain(const struct cuda_call *call) {
    int result = make(call);
    if (result == CUDA_SUCCESS)
        count_retain((unsigned)call->args[1], 1);
    return result;
}

static bool is_primary_active(unsigned device) {
    unsigned flags = 0;
    int active = 0;
    return ASK(cuDevicePrimaryCtxGetState, device, &flags, &active) && active;
}

// The driver has the final word on which release is the last, since the CUDA runtime can retain and
// release through private entry points. The count tells whether a retain has come since it
// answered.
int hook_release(const struct cuda_call *call) {
    unsigned device = (unsigned)call->args[0];
    int result = call_driver(call);
    if (result != CUDA_SUCCESS)
        return result;
    generation++;
    unsigned left = count_retain(device, -1);
    if (has_managed && !is_primary_active(device) && count_retain(device, 0) <= left)
        finish(take(PRIMARY, device), true);
    return result;
}

// A reset keeps the retain count.
int hook_reset(const struct cuda_call *call) {
    return end(call, PRIMARY, (unsigned)call->args[0]);
}

// Returns a context's record, first ending any that an earlier context at its address left.
static struct object *record_of(uintptr_t context, uint64_t id, struct object *parent) {
    struct object *record = objects_find(KEY(CONTEXT, context));
    if (record && record->context_id == id)
        return record;
    objects_forget(KEY(CONTEXT, context));
    if ((record = objects_add(parent, KEY(CONTEXT, context))))
        record->context_id = id;
    return record;
}

int hook_create(const struct cuda_call *call) {
    int result = make(call);
    if (result == CUDA_SUCCESS) {
        uintptr_t context = *(const uintptr_t *)call->args[0];
        uint64_t id = id_of(context);
        LOCKED;
        objects_forget(KEY(CONTEXT, context));
        record_of(context, id, NULL);
    }
    return result;
}

int hook_destroy(const struct cuda_call *call) {
    return end(call, CONTEXT, call->args[0]);
}

// The calling thread's context.
struct current {
    uintptr_t context;
    uint64_t id;
    unsigned device;
    uint8_t uuid[UUID_SIZE];
};

static bool find_current(struct current *current) {
    if (!ASK(cuCtxGetCurrent, &current->context, 0, 0) || !current->context ||
        !ASK(cuCtxGetDevice, &current->device, 0, 0))
        return false;
    current->id = id_of(current->context);
    return ASK(cuDeviceGetUuid, current->uuid, current->device, 0);
}

static struct object *current_record(const struct current *current) {
    struct object *primary = objects_find(KEY(PRIMARY, current->device));
    if (!primary)
        primary = objects_add(NULL, KEY(PRIMARY, current->device));
    return primary ? record_of(current->context, current->id, primary) : NULL;
}

// Returns false to refuse. `*charge` stays NULL if the memory is not to be counted.
static bool reserve_managed(const struct current *current, uint64_t bytes, struct charge **charge) {
    LOCKED;
    int gpu = budget_find_gpu(current->uuid);
    if (budget_managed_policy() == MANAGED_ALLOW)
        return true;
    if (budget_managed_policy() == MANAGED_CHARGE) {
        current_record(current); // a dead namesake's charges must not count against this one
        *charge = charge_reserve(gpu, KIND_MANAGED, bytes);
    }
    return *charge || !budget_refuse(gpu, current->uuid, KIND_MANAGED, bytes);
}

int hook_alloc_managed(const struct cuda_call *call) {
    uint64_t asked = call->args[1];
    uint64_t bytes = (asked > INT64_MAX ? INT64_MAX : asked) + REGION_PAGE - 1;
    bytes -= bytes % REGION_PAGE;
    struct current current = {0};
    struct charge *charge = NULL;
    // With no living context, or no size, the driver has an error of its own to give.
    if (asked > 0 && find_current(&current) && !reserve_managed(&current, bytes, &charge))
        return CUDA_OUT_OF_MEMORY;
    int result = call_driver(call);
    if (!charge)
        return result;

    LOCKED;
    if (result != CUDA_SUCCESS) {
        charge_drop(charge);
        return result;
    }
    charge_commit(charge, bytes);
    has_managed = true;
    uintptr_t address = *(const uintptr_t *)call->args[0];
    objects_forget(KEY(MANAGED, address));
    struct object *context = current_record(&current);
    struct object *memory = context ? objects_add(context, KEY(MANAGED, address)) : NULL;
    if (memory) // or else it stays charged until the process ends
        memory->charge = charge;
    return result;
}

int hook_free(const struct cuda_call *call) {
    return has_managed ? end(call, MANAGED, call->args[0]) : call_driver(call);
}
