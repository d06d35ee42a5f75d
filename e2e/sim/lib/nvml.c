// The stand-in for libnvidia-ml.so.1.
#include "sim.h"
#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum {
    SUCCESS = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    GPU_IS_LOST = 15,
    UNKNOWN = 999,
};

struct memory_v2 {
    uint32_t version;
    uint64_t total, reserved, free, used;
};

struct process {
    uint32_t pid;
    uint64_t bytes;
    uint32_t gpu_instance, compute_instance;
};

typedef const char *device;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct client client;
static unsigned users;
static const char devices[RM_MAX_GPUS];

static void unlock(const int *unused) {
    (void)unused;
    pthread_mutex_unlock(&mutex);
}

#define LOCKED                                                                                     \
    __attribute__((cleanup(unlock), unused)) const int locked = pthread_mutex_lock(&mutex)

// Starts a function that takes a device, and names its index `gpu`.
#define ON(device)                                                                                 \
    LOCKED;                                                                                        \
    unsigned gpu = (unsigned)((device)-devices);                                                   \
    if (!users || gpu >= client.machine.count)                                                     \
    return users ? INVALID_ARGUMENT : UNINITIALIZED

static int result_of(uint32_t status) {
    if (status == RM_OK)
        return SUCCESS;
    return status == RM_GPU_LOST ? GPU_IS_LOST : UNKNOWN;
}

static int put_text(char *out, unsigned size, const char *text) {
    return (unsigned)snprintf(out, size, "%s", text) < size ? SUCCESS : INSUFFICIENT_SIZE;
}

API int nvmlInit_v2(void) {
    LOCKED;
    if (!users && !client_open(&client))
        return DRIVER_NOT_LOADED;
    users++;
    return SUCCESS;
}

API int nvmlInit(void) __attribute__((alias("nvmlInit_v2")));

API int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    return nvmlInit_v2();
}

API int nvmlShutdown(void) {
    LOCKED;
    if (!users)
        return UNINITIALIZED;
    if (--users == 0)
        client_close(&client);
    return SUCCESS;
}

API const char *nvmlErrorString(int result) {
    if (result == GPU_IS_LOST)
        return "GPU is lost";
    return result == DRIVER_NOT_LOADED ? "Driver Not Loaded" : "Simulated NVML error";
}

API int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    LOCKED;
    return users ? put_text(version, size, client.machine.version) : UNINITIALIZED;
}

API int nvmlDeviceGetCount_v2(unsigned *count) {
    LOCKED;
    *count = client.machine.count;
    return users ? SUCCESS : UNINITIALIZED;
}

API int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *out) {
    ON(&devices[index % RM_MAX_GPUS]);
    *out = &devices[gpu];
    return index == gpu ? result_of(client_attach(&client, gpu)) : INVALID_ARGUMENT;
}

API int nvmlDeviceGetUUID(device d, char *uuid, unsigned size) {
    ON(d);
    char text[41];
    format_uuid(client.machine.gpus[gpu].uuid, text);
    return put_text(uuid, size, text);
}

API int nvmlDeviceGetHandleByUUID(const char *uuid, device *out) {
    char text[41];
    for (unsigned i = 0; i < RM_MAX_GPUS && nvmlDeviceGetUUID(&devices[i], text, sizeof text) == 0;
         i++) {
        if (strcmp(text, uuid) == 0)
            return nvmlDeviceGetHandleByIndex_v2(i, out);
    }
    return NOT_FOUND;
}

API int nvmlDeviceGetName(device d, char *name, unsigned size) {
    ON(d);
    return put_text(name, size, SIM_NAME);
}

API int nvmlDeviceGetMinorNumber(device d, unsigned *minor) {
    ON(d);
    *minor = client.machine.gpus[gpu].minor;
    return SUCCESS;
}

// A mode can change while NVML is open.
static uint32_t mode_of(unsigned gpu) {
    client_control(&client, client.handle, SIM_INVENTORY, &client.machine, sizeof client.machine);
    return client.machine.gpus[gpu].mode;
}

API int nvmlDeviceGetMigMode(device d, unsigned *current, unsigned *pending) {
    ON(d);
    *current = *pending = mode_of(gpu) == SIM_MIG;
    return SUCCESS;
}

API int nvmlDeviceGetComputeMode(device d, unsigned *out) {
    ON(d);
    enum {
        DEFAULT = 0,
        PROHIBITED = 2,
        EXCLUSIVE_PROCESS = 3
    };
    uint32_t mode = mode_of(gpu);
    *out = DEFAULT;
    if (mode == SIM_EXCLUSIVE || mode == SIM_PROHIBITED)
        *out = mode == SIM_EXCLUSIVE ? EXCLUSIVE_PROCESS : PROHIBITED;
    return SUCCESS;
}

API int nvmlDeviceGetMemoryAffinity(device d, unsigned words, unsigned long *mask, unsigned scope) {
    ON(d);
    (void)scope;
    int32_t node = client.machine.gpus[gpu].numa_node;
    if (words == 0)
        return INVALID_ARGUMENT;
    if (node < 0)
        return NOT_SUPPORTED;
    memset(mask, 0, words * sizeof *mask);
    mask[0] = 1UL << node;
    return SUCCESS;
}

API int nvmlDeviceGetUtilizationRates(device d, unsigned gpu_and_memory[2]) {
    ON(d);
    uint32_t percent = 0;
    uint32_t status = client_control(&client, client.gpus[gpu].subdevice, SIM_UTILIZATION, &percent,
                                     sizeof percent);
    gpu_and_memory[0] = percent;
    gpu_and_memory[1] = 0;
    return status == RM_UNSUPPORTED ? NOT_SUPPORTED : result_of(status);
}

API int nvmlDeviceGetMemoryInfo_v2(device d, struct memory_v2 *memory) {
    ON(d);
    struct sizes sizes;
    uint32_t status = client_sizes(&client, gpu, &sizes);
    *memory = (struct memory_v2){memory->version, sizes.ram, sizes.ram - sizes.heap, sizes.free,
                                 sizes.heap - sizes.free};
    return status == RM_OK && sizes.ram == 0 ? NOT_SUPPORTED : result_of(status);
}

API int nvmlDeviceGetMemoryInfo(device d, uint64_t total_free_used[3]) {
    struct memory_v2 memory = {0};
    int result = nvmlDeviceGetMemoryInfo_v2(d, &memory);
    total_free_used[0] = memory.total;
    total_free_used[1] = memory.free;
    total_free_used[2] = memory.used + memory.reserved;
    return result;
}

API int nvmlDeviceGetComputeRunningProcesses_v3(device d, unsigned *count, struct process *out) {
    ON(d);
    static struct sim_processes processes;
    uint32_t status = client_control(&client, client.gpus[gpu].subdevice, SIM_PROCESSES, &processes,
                                     sizeof processes);
    if (status != RM_OK)
        return result_of(status);
    unsigned room = *count;
    *count = (unsigned)processes.count;
    if (*count > room)
        return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++)
        out[i] = (struct process){(uint32_t)processes.list[i].pid, processes.list[i].bytes,
                                  UINT32_MAX, UINT32_MAX};
    return SUCCESS;
}

API int nvmlDeviceGetGraphicsRunningProcesses_v3(device d, unsigned *count, struct process *out) {
    ON(d);
    (void)out;
    *count = 0;
    return SUCCESS;
}
