// Follows CUDA contexts. Their own memory passes the gate, which charges and refunds it exactly
// whatever happens here; this only names it. Managed memory does not pass the gate, so it is
// charged here, and ends with its context.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Whether the calling thread is inside a call that makes a context.
bool contexts_making_one(void);

// Changes whenever a context may have been made, and so a dead one's pointer given out again.
uint64_t contexts_generation(void);

// Differs for any two contexts that have had this pointer.
uint64_t contexts_identify(uintptr_t context);

void contexts_after_fork(void);
