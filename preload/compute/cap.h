// Holds a fence to its share: a token bucket in words that the fence's processes share. It takes no
// lock and reads no clock, so a process that dies or stops in it holds nobody up.
#pragma once

#include "compute/units.h"
#include "region/region.h"

// Takes GPU time out of the bucket or, if it is negative, puts it back. It draws on what had been
// saved when the work was launched.
void cap_pay(struct gpu_ledger *ledger, struct terms terms, int64_t gpu_time, uint64_t launched_at,
             uint64_t now);

// Returns the instant from which the work so far is within the share.
uint64_t cap_paid_until(struct gpu_ledger *ledger, struct terms terms, uint64_t now);

// Records that the fence's launches pass through, so that a later share starts with nothing saved.
void cap_note_uncapped(struct gpu_ledger *ledger);

// Adds to the GPU time that the host reads. That figure never falls, so a refund is set against
// what comes later.
void cap_count(struct gpu_ledger *ledger, int64_t gpu_time);

// Gives up what the share has earned before an instant, and the work so far has not used.
void cap_forgo_savings(struct gpu_ledger *ledger, uint64_t until);
