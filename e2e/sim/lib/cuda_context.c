// Contexts, and modules, which hold nothing here.
#include "cuda.h"
#include <stdlib.h>

enum {
    MAX_NESTING = 32,
    RESIDENT_THREADS = 132 * 2048, // an H100's; each has a stack
    DEFAULT_STACK = 1024,
};

// The allocations of a context on an H200, from the traces in e2e/record.
static const uint64_t context_mib[] = {6, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 70, 2, 414};

static __thread struct context *stack[MAX_NESTING];
static __thread int depth;
static uint64_t last_id;

int current_context(struct context **context) {
    *context = stack[depth];
    if (!*context)
        return INVALID_CONTEXT;
    return (*context)->id ? SUCCESS : CONTEXT_IS_DESTROYED;
}

static void tear_down(struct context *context) {
    for (struct block *block = cuda.blocks, *next = NULL; block; block = next) {
        next = block->next;
        if (block->context == context)
            block_free(block);
    }
    if (context->channel_group)
        client_free(&cuda.client, context->channel_group);
    *context = (struct context){.gpu = context->gpu, .retains = context->retains};
}

static int build(struct context *context, int device) {
    unsigned gpu = context->gpu = cuda.devices[device].gpu;
    int result = result_of(client_alloc(&cuda.client, cuda.client.gpus[gpu].device,
                                        RM_CLASS_CHANNEL_GROUP, NULL, &context->channel_group));
    struct block *block = NULL;
    for (size_t i = 0; result == SUCCESS && i < sizeof context_mib / sizeof context_mib[0]; i++)
        result = block_new(gpu, context, context_mib[i] * MIB, &block);
    if (result == SUCCESS)
        context->id = ++last_id;
    else
        tear_down(context);
    return result;
}

API int cuDevicePrimaryCtxRetain(struct context **out, int device) {
    ENTER_DEVICE(device);
    struct context *primary = &cuda.devices[device].primary;
    if (!primary->id)
        TRY(build(primary, device));
    primary->retains++;
    *out = primary;
    return SUCCESS;
}

API int cuDevicePrimaryCtxRelease_v2(int device) {
    ENTER_DEVICE(device);
    struct context *primary = &cuda.devices[device].primary;
    if (primary->retains == 0)
        return INVALID_CONTEXT;
    if (--primary->retains == 0)
        tear_down(primary);
    return SUCCESS;
}

API int cuDevicePrimaryCtxRelease(int device) {
    int result = cuDevicePrimaryCtxRelease_v2(device);
    return result == INVALID_CONTEXT ? SUCCESS : result;
}

API int cuDevicePrimaryCtxReset_v2(int device) {
    ENTER_DEVICE(device);
    tear_down(&cuda.devices[device].primary);
    return SUCCESS;
}

API int cuDevicePrimaryCtxReset(int device) {
    return cuDevicePrimaryCtxReset_v2(device);
}

API int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    ENTER_DEVICE(device);
    *flags = 0;
    *active = cuda.devices[device].primary.id != 0;
    return SUCCESS;
}

// Destroyed contexts are kept and used again: the real library reuses their addresses too.
API int cuCtxCreate_v2(struct context **out, unsigned flags, int device) {
    static struct context contexts[256];
    (void)flags;
    ENTER_DEVICE(device);
    for (size_t i = 0; depth + 1 < MAX_NESTING && i < sizeof contexts / sizeof contexts[0]; i++) {
        if (!contexts[i].id) {
            TRY(build(&contexts[i], device));
            *out = stack[++depth] = &contexts[i];
            return SUCCESS;
        }
    }
    return OUT_OF_MEMORY;
}

API int cuCtxCreate(struct context **out, unsigned flags, int device) {
    return cuCtxCreate_v2(out, flags, device);
}

API int cuCtxCreate_v3(struct context **out, void *params, int count, unsigned flags, int device) {
    return !params == !count ? cuCtxCreate_v2(out, flags, device) : INVALID_VALUE;
}

API int cuCtxCreate_v4(struct context **out, void *params, unsigned flags, int device) {
    (void)params;
    return cuCtxCreate_v2(out, flags, device);
}

API int cuCtxDestroy_v2(struct context *context) {
    ENTER;
    if (!context || !context->id || context->retains)
        return context ? INVALID_CONTEXT : INVALID_VALUE;
    tear_down(context);
    if (depth > 0 && stack[depth] == context)
        depth--;
    return SUCCESS;
}

API int cuCtxDestroy(struct context *context) {
    return cuCtxDestroy_v2(context);
}

API int cuCtxSetCurrent(struct context *context) {
    ENTER;
    stack[depth] = context;
    return SUCCESS;
}

API int cuCtxGetCurrent(struct context **context) {
    ENTER;
    *context = stack[depth];
    return SUCCESS;
}

API int cuCtxPushCurrent_v2(struct context *context) {
    ENTER;
    if (!context || depth + 1 == MAX_NESTING)
        return INVALID_VALUE;
    stack[++depth] = context;
    return SUCCESS;
}

API int cuCtxPopCurrent_v2(struct context **context) {
    ENTER;
    if (!stack[depth])
        return INVALID_CONTEXT;
    if (context)
        *context = stack[depth];
    stack[depth] = NULL;
    depth -= depth > 0;
    return SUCCESS;
}

API int cuCtxGetId(struct context *context, uint64_t *id) {
    ENTER;
    if (!context)
        TRY(current_context(&context));
    *id = context->id;
    return *id ? SUCCESS : CONTEXT_IS_DESTROYED;
}

API int cuCtxGetDevice(int *device) {
    ENTER_CONTEXT;
    for (*device = 0; cuda.devices[*device].gpu != context->gpu; ++*device) {
    }
    return SUCCESS;
}

// Only the stack size, limit 0, takes memory here.
API int cuCtxSetLimit(int limit, uint64_t value) {
    ENTER_CONTEXT;
    if (limit != 0)
        return SUCCESS;
    if (context->stack)
        block_free(context->stack);
    context->stack = NULL;
    if (value <= DEFAULT_STACK)
        return SUCCESS;
    return block_new(context->gpu, context, (value - DEFAULT_STACK) * RESIDENT_THREADS,
                     &context->stack);
}

API int cuCtxSynchronize(void) {
    ENTER_CONTEXT;
    return work_finish(context->gpu);
}
ALIAS(cuStreamSynchronize, cuCtxSynchronize);
ALIAS(cuModuleUnload, cuCtxSynchronize);

API int cuModuleLoadData(void **handle) {
    ENTER_CONTEXT;
    *handle = context;
    return SUCCESS;
}
ALIAS(cuModuleGetFunction, cuModuleLoadData);
