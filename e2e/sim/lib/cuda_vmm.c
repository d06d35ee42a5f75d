// Memory by handle: creating, mapping, and sharing it with other processes.
#include "cuda.h"
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    ON_DEVICE = 1,
};

struct mapping {
    struct mapping *next;
    char *address;
    struct block *block;
};

static struct mapping *mappings;

API int cuMemGetAllocationGranularity(uint64_t *granularity) {
    *granularity = 2 * MIB;
    return SUCCESS;
}

API int cuMemCreate(struct block **handle, uint64_t bytes, const int properties[4]) {
    int device = properties[2] == ON_DEVICE ? properties[3] : 0;
    ENTER_DEVICE(device);
    if (bytes % (2 * MIB) != 0)
        return INVALID_VALUE;
    if (properties[2] != ON_DEVICE)
        return block_on_host(NULL, bytes, handle);
    return block_new(cuda.devices[device].gpu, NULL, bytes, handle);
}

// The driver hears of it only once the last mapping is gone as well.
API int cuMemRelease(struct block *handle) {
    ENTER;
    if (--handle->users == 0)
        block_free(handle);
    return SUCCESS;
}

API int cuMemAddressReserve(char **address, uint64_t bytes) {
    *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *address == MAP_FAILED ? OUT_OF_MEMORY : SUCCESS;
}

API int cuMemAddressFree(char *address, uint64_t bytes) {
    return munmap(address, bytes) == 0 ? SUCCESS : INVALID_VALUE;
}

API int cuMemMap(char *address, uint64_t bytes, uint64_t offset, struct block *handle) {
    (void)bytes, (void)offset;
    ENTER;
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return OUT_OF_MEMORY;
    *mapping = (struct mapping){mappings, address, handle};
    mappings = mapping;
    handle->users++;
    return SUCCESS;
}

API int cuMemSetAccess(void) {
    ENTER;
    return SUCCESS;
}

API int cuMemUnmap(const char *address, uint64_t bytes) {
    ENTER;
    for (struct mapping **link = &mappings; *link;) {
        struct mapping *mapping = *link;
        if ((uintptr_t)mapping->address - (uintptr_t)address >= bytes) {
            link = &mapping->next;
            continue;
        }
        if (--mapping->block->users == 0)
            block_free(mapping->block);
        *link = mapping->next;
        free(mapping);
    }
    return SUCCESS;
}

API int cuMemExportToShareableHandle(int *fd, const struct block *handle) {
    ENTER;
    struct rm_export_objects export = {
        .fd = kernel_open(), .max_objects = 1, .handles = {handle->handle}, .count = 1};
    uint32_t status =
        client_control(&cuda.client, cuda.client.handle, RM_EXPORT_OBJECTS, &export, sizeof export);
    if (status != RM_OK)
        close(export.fd);
    *fd = export.fd;
    return result_of(status);
}

// The content is not shared, only the video memory's lifetime.
API int cuMemImportFromShareableHandle(struct block **handle, intptr_t fd) {
    ENTER;
    struct rm_import_objects import = {.fd = (int)fd,
                                       .parent = cuda.client.gpus[cuda.devices[0].gpu].device,
                                       .handles = {++cuda.client.last_handle},
                                       .count = 1};
    TRY(result_of(client_control(&cuda.client, cuda.client.handle, RM_IMPORT_OBJECTS, &import,
                                 sizeof import)));
    TRY(block_on_host(NULL, 1, handle));
    (*handle)->handle = import.handles[0];
    return SUCCESS;
}
