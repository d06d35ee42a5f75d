// Follows CUDA contexts. Their own memory passes the gate, which charges and refunds it exactly
// whatever happens here; this only names it. Managed memory does not pass the gate, so it is
// charged here, and ends with its context.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Whether the calling thread is inside a call that makes a context.
bool contexts_making_one(void);

enum {
    UNKNOWN_CONTEXT = 0,
};

// Differs for any two contexts that have had this pointer, and is UNKNOWN_CONTEXT between them.
uint64_t contexts_identify(uintptr_t context);

void contexts_after_fork(void);
