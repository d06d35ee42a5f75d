// The arithmetic that a container's processes share. It takes no lock, so a process that is killed
// or stopped at any instruction holds nobody up. All amounts are in pages.
#pragma once

#include "region/region.h"
#include <stdbool.h>

struct ledger_ref {
    struct ledger *ledger;
    unsigned gpu;
};

// Grants `pages` to `slot` unless the GPU's total would pass `limit`. `*used` gets the total that
// the decision was made on.
bool ledger_reserve(struct ledger_ref at, unsigned slot, uint64_t pages, uint64_t limit,
                    uint64_t *used);
void ledger_release(struct ledger_ref at, unsigned slot, uint64_t pages);
uint64_t ledger_used(struct ledger_ref at);
void ledger_note_peak(struct ledger_ref at, uint64_t used);
void ledger_note_refusal(struct ledger_ref at, uint64_t pages, enum cause cause);

// Takes back what dead processes hold, other than `own_slot`. It opens `path` to test their locks.
void ledger_reclaim(struct ledger_ref at, const char *path, int own_slot);

// Returns how many slots have ever been claimed. It is within the table, whatever the file holds.
unsigned ledger_slots_used(const struct ledger *ledger);

// Claims a free slot for as long as this process, or a forked child of it, lives without exec.
// Returns -1 with errno set; EUSERS means that every slot is alive.
int ledger_claim(struct ledger *ledger, unsigned gpu_count, const char *path);
