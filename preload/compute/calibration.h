// Checks a fence's estimates against the driver's readings of how busy the GPU was. When the fence
// is alone, the readings are its true GPU time. Otherwise they only show whether a process is at
// work that publishes nothing: one with no fence, with another user's, or with an older library.
#pragma once

#include "compute/neighbours.h"
#include "nvidia/rm_query.h"
#include "region/region.h"

#define READING_PERIOD (200 * MILLISECOND) // the driver's

// Returns what to charge for so many launches, whose estimates add up to `cost`.
uint64_t calibration_apply(const struct calibration *calibration, uint64_t cost, uint64_t launches);

// Notes that launches are not being counted, so the readings up to the next update say nothing. The
// load may change meanwhile, so the corrections start anew.
void calibration_interrupt(struct calibration *calibration);

// Counts launches. The latest went into `stream`.
void calibration_note_launches(struct calibration *calibration, uint64_t count, uintptr_t stream);

// Returns true to the one caller who is to fetch the readings now. `is_waiting` says that the
// caller has time to spare.
bool calibration_claim(struct gpu_ledger *ledger, struct terms terms, bool is_waiting,
                       uint64_t now);

// What the fences on the GPU have published.
struct known_work {
    struct activity_summary own;
    struct neighbour_totals neighbours;
};

// Takes all the readings that the driver keeps, oldest first, or none if it would not give them.
// Returns GPU time to charge or, if it is negative, to refund.
int64_t calibration_update(struct gpu_ledger *ledger, const struct reading *readings,
                           unsigned count, const struct known_work *known, uint64_t now);
