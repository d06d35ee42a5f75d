#include "fake_driver.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

_Thread_local struct fake fake;
int control_fd;

// Answers the gate's own questions, or returns -1 for any other command.
static int answer_query(const struct rm_control *call) {
    struct rm_handle_info *info = call->params;
    struct rm_id_info *id = call->params;
    uint32_t *words = call->params;
    switch (call->command) {
    case RM_GET_HANDLE_INFO: {
        bool device = info->handle - DEVICE <= UNLISTED;
        if (info->index == RM_HANDLE_CLASS)
            info->result = device ? RM_CLASS_DEVICE : RM_CLASS_SUBDEVICE;
        else
            info->result = device ? call->client : info->handle - SUBDEVICE + DEVICE;
        return !device && info->handle - SUBDEVICE > UNLISTED;
    }
    case RM_FIND_SUBDEVICE:
        words[1] = call->object - DEVICE + SUBDEVICE;
        return fake.no_subdevices;
    case RM_GET_GID:
        memset(((struct rm_gid *)call->params)->uuid, 0xa0 + (int)call->object - SUBDEVICE, 16);
        return 0;
    case RM_GET_ATTACHED_IDS: // not in the order of their instances
        memcpy(words, (uint32_t[]){0x72, 0x71, 0x70, UINT32_MAX}, 4 * sizeof words[0]);
        return 0;
    case RM_GET_ID_INFO:
        id->device_instance = id->id - 0x70;
        return 0;
    case RM_GET_UUID_FROM_ID:
        memset(((struct rm_uuid_from_id *)call->params)->uuid, 0xa0 + (int)words[0] - 0x70, 16);
        return 0;
    default:
        return -1;
    }
}

static void give(uint32_t *handle, uint64_t *size, const struct fake *told) {
    *size = told->size ? told->size : (*size + 64 * KIB - 1) & ~(64 * KIB - 1);
    *handle = told->handle ? told->handle : *handle;
}

static void answer_heap(struct rm_heap *heap, const struct fake *told) {
    heap->status = told->status | (heap->handle == heap->parent);
    if (heap->function == RM_HEAP_ALLOC_PITCH)
        heap->by_pitch.size = (uint64_t)heap->by_pitch.height * heap->by_pitch.pitch;
    if (heap->function == RM_HEAP_INFO)
        heap->total = heap->free = heap->largest_free = CARD_KIB * KIB;
    else if (heap->function == RM_HEAP_ALLOC_RANGE)
        give(&heap->handle, &heap->by_range.size, told);
    else if (heap->function != RM_HEAP_FREE)
        give(&heap->handle, &heap->by_size.size, told);
}

static void answer_alloc(struct rm_alloc *alloc, size_t size, const struct fake *told) {
    uint32_t *status = size == RM_ALLOC_SHORT_SIZE ? &alloc->brief.status : &alloc->full.status;
    *status = told->status | (alloc->handle == alloc->parent);
    if (alloc->class == RM_CLASS_VIDEO_MEMORY)
        give(&alloc->handle, &((struct rm_memory_params *)alloc->params)->size, told);
}

// Size answers are left as the test filled them in.
static int fake_ioctl(int fd, unsigned long request, void *body) {
    (void)fd;
    unsigned number = _IOC_NR(request);
    size_t size = _IOC_SIZE(request);
    if (body && number == RM_WRAPPED && size == sizeof(struct rm_wrapped)) {
        const struct rm_wrapped *wrapped = body;
        number = wrapped->number, size = wrapped->size, body = wrapped->arg;
    }
    struct rm_control *call = body;
    bool is_control = body && number == RM_CONTROL && size == sizeof *call;
    int answer = is_control && call->params ? answer_query(call) : -1;
    if (answer >= 0) {
        call->status = (uint32_t)answer;
        fake.queries++;
        errno = ENOTRECOVERABLE; // the gate must not let this show
        return 0;
    }

    struct fake told = fake;
    fake = (struct fake){.no_subdevices = told.no_subdevices,
                         .requests = told.requests + 1,
                         .queries = told.queries};
    if (told.meanwhile)
        told.meanwhile();
    if (told.error || !body) {
        errno = told.error ? told.error : EFAULT;
        return -1;
    }
    if (is_control)
        call->status = told.status;
    else if (number == RM_ALLOC)
        answer_alloc(body, size, &told);
    else if (number == RM_HEAP)
        answer_heap(body, &told);
    else if (number == RM_FREE && size == sizeof(struct rm_free))
        ((struct rm_free *)body)->status = told.status;
    else if (number == RM_DUP && size == sizeof(struct rm_dup))
        ((struct rm_dup *)body)->status = told.status | (((struct rm_dup *)body)->parent != DEVICE);
    return 0;
}

// Any file that takes locks will do.
int open_control_file(void) {
    char path[96];
    (void)snprintf(path, sizeof path, "%s/limits", region_path);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    CHECK(fd >= 0);
    return fd;
}

void start_driver(void) {
    below_the_gate = fake_ioctl;
    control_fd = open_control_file();
}

uint32_t send_request(unsigned number, void *body, size_t size, const uint32_t *status) {
    errno = EDOM;
    if (ioctl(control_fd, RM_REQUEST(number, size), body) != 0)
        return UINT32_MAX;
    CHECK_EQUAL(errno, EDOM);
    return *status;
}

uint32_t allocate_in(uint32_t client, uint32_t parent, uint32_t handle, uint64_t bytes) {
    struct rm_memory_params params = {.size = bytes};
    struct rm_alloc request = {client, parent, handle, RM_CLASS_VIDEO_MEMORY, .params = &params};
    return send_request(RM_ALLOC, &request, sizeof request, &request.full.status);
}

uint32_t allocate(uint32_t handle, uint64_t bytes) {
    return allocate_in(CLIENT, DEVICE, handle, bytes);
}

uint32_t release(uint32_t client, uint32_t handle) {
    struct rm_free request = {.client = client, .object = handle};
    return send_request(RM_FREE, &request, sizeof request, &request.status);
}

uint32_t duplicate(uint32_t client, uint32_t handle, uint32_t from_client, uint32_t from) {
    struct rm_dup request = {client, DEVICE, handle, from_client, from, 0, 0};
    return send_request(RM_DUP, &request, sizeof request, &request.status);
}

uint32_t control(uint32_t object, uint32_t command, void *params, uint32_t size) {
    struct rm_control request = {CLIENT, object, command, 0, params, size, 0};
    return send_request(RM_CONTROL, &request, sizeof request, &request.status);
}
