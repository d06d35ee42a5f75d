// Stream-ordered allocation. A pool keeps what is freed until it is trimmed or destroyed.
#include "cuda.h"
#include <stdlib.h>

#define GRANULE (32 * MIB)

struct pool {
    unsigned gpu;
};

static struct pool default_pools[RM_MAX_GPUS];

static struct pool *default_pool(unsigned gpu) {
    default_pools[gpu].gpu = gpu;
    return &default_pools[gpu];
}

static void trim(const struct pool *pool) {
    for (struct block *block = cuda.blocks, *next = NULL; block; block = next) {
        next = block->next;
        if (block->pool == pool && block->users == 0)
            block_free(block);
    }
}

static int take(struct pool *pool, uint64_t bytes, char **address) {
    bytes = (bytes + GRANULE - 1) / GRANULE * GRANULE;
    struct block *block = cuda.blocks;
    while (block && !(block->pool == pool && block->users == 0 && block->bytes == bytes))
        block = block->next;
    if (!block && block_new(pool->gpu, NULL, bytes, &block) != SUCCESS) {
        trim(pool);
        TRY(block_new(pool->gpu, NULL, bytes, &block));
    }
    block->pool = pool;
    block->users = 1;
    *address = block->address;
    return SUCCESS;
}

API int cuDeviceGetDefaultMemPool(struct pool **pool, int device) {
    ENTER_DEVICE(device);
    *pool = default_pool(cuda.devices[device].gpu);
    return SUCCESS;
}
ALIAS(cuDeviceGetMemPool, cuDeviceGetDefaultMemPool);

API int cuMemPoolCreate(struct pool **pool, const int properties[4]) {
    int device = properties[3];
    ENTER_DEVICE(device);
    if (!(*pool = malloc(sizeof **pool)))
        return OUT_OF_MEMORY;
    (*pool)->gpu = cuda.devices[device].gpu;
    return SUCCESS;
}

API int cuMemPoolTrimTo(struct pool *pool) {
    ENTER;
    trim(pool);
    return SUCCESS;
}
ALIAS(cuMemPoolDestroy, cuMemPoolTrimTo);

API int cuMemAllocFromPoolAsync(char **address, uint64_t bytes, struct pool *pool) {
    ENTER_CONTEXT;
    return take(pool, bytes, address);
}

API int cuMemAllocAsync(char **address, uint64_t bytes) {
    ENTER_CONTEXT;
    return take(default_pool(context->gpu), bytes, address);
}

API int cuMemFreeAsync(char *address) {
    ENTER_CONTEXT;
    struct block *block = block_at(address);
    if (!block || block->users == 0)
        return INVALID_VALUE;
    if (--block->users == 0 && !block->pool)
        block_free(block);
    return SUCCESS;
}

API int cuMemFreeAsync_ptsz(char *address) {
    return cuMemFreeAsync(address);
}
