// This process's access to its container's budget: the mapped region and a slot in its ledger.
// Callers hold the books' lock. Amounts are in bytes, and whole pages.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    NO_BUDGET = -1,
};

struct budget {
    uint64_t limit;
    uint64_t free;
};

// Returns the GPU's index in the region, or NO_BUDGET if it is not listed or there is no region.
int budget_find_gpu(const uint8_t *uuid);

// `*used` gets the container's total on that GPU before this reservation.
bool budget_reserve(int gpu, uint64_t bytes, uint64_t *used);

// Replaces a reservation by what the driver really allocated, even if that passes the limit.
void budget_commit(int gpu, uint64_t reserved, uint64_t actual, uint64_t used);
void budget_release(int gpu, uint64_t bytes);

// Counts a refusal and tells the user its cause.
void budget_refuse(int gpu, const uint8_t *uuid, uint64_t bytes);

struct budget budget_of(int gpu);
void budget_after_fork(void);
