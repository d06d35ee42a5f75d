// This process's access to its container's budget: the mapped region and a slot in its ledger.
// Callers hold the books' lock. Amounts are in bytes, and whole pages.
#pragma once

#include "region.h"
#include <stdbool.h>
#include <stdint.h>

enum {
    NO_BUDGET = -1,
};

enum kind {
    KIND_BUFFER,
    KIND_CONTEXT,
    KIND_MANAGED,
};

struct budget {
    uint64_t limit;
    uint64_t free;
};

// Returns the GPU's index in the region, or NO_BUDGET if it is not listed or there is no region.
int budget_find_gpu(const uint8_t *uuid);

// `*used` gets the container's total on that GPU before this reservation.
bool budget_reserve(int gpu, enum kind kind, uint64_t bytes, uint64_t *used);

// Replaces a reservation by what the driver really allocated, even if that passes the limit.
void budget_commit(int gpu, enum kind kind, uint64_t reserved, uint64_t actual, uint64_t used);
void budget_release(int gpu, enum kind kind, uint64_t bytes);

// Counts a refusal and tells the user its cause. Returns false if the operator only audits, and the
// allocation is to go ahead.
bool budget_refuse(int gpu, const uint8_t *uuid, enum kind kind, uint64_t bytes);

// The same for a request that could not be understood.
bool budget_refuse_unknown(const char *what);

// The driver itself had no memory for an allocation that the limit allowed.
void budget_note_card_full(int gpu, uint64_t bytes);

struct budget budget_of(int gpu);
bool budget_has_share(void);

// Both stay mapped for good once budget_find_gpu has found a GPU.
const struct limits *budget_limits(void);
struct ledger *budget_ledger(void);

enum managed_policy budget_managed_policy(void);

// The process has a client of the driver, whose memory a forked child would keep alive.
void budget_note_client(void);
void budget_before_fork(void);
void budget_after_fork(void);
