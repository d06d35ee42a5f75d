// What this process holds on the GPUs, kept in step with the driver. A change is begun before the
// driver is called and ended after it; no lock is held in between. Nothing here changes errno.
#pragma once

#include "budget.h"
#include "query.h"

struct charge;
struct object;

// Returns false if the allocation must be refused. In an audit, one that cannot be counted goes
// ahead with no charge.
bool books_reserve(struct handle parent, uint64_t bytes, struct charge **charge);
void books_commit(struct charge *charge, struct handle parent, uint32_t id, uint64_t bytes);

// Reports an allocation that cannot be read, and returns whether it must be refused.
bool books_refuse_layout(void);

// Gives up a reservation's charge, or one from books_hold.
void books_drop(struct charge *charge);

// The same after the driver has found no memory for it.
void books_drop_for_full_card(struct charge *charge);

// The driver reuses handles, so one that it has just given out cannot mean what it meant before.
void books_note_client(uint32_t client);
void books_note_device(struct handle device, uint32_t instance);

// Both return NULL for an object that this process is not charged for.
struct charge *books_hold(struct handle memory);
struct charge *books_hold_export(int fd, unsigned index);

// Passes a held charge to a new handle.
void books_adopt(struct charge *charge, struct handle parent, uint32_t id);
void books_export(struct handle memory, int fd, unsigned index);

struct removal {
    struct object *object; // NULL if the books do not have it
    uint32_t parent;
};

struct removal books_begin_free(struct handle object);
void books_end_free(struct removal removal, struct handle object, bool freed);

// The budget of the GPU that a device or subdevice stands for.
struct budget books_budget(struct handle object);

// A device through which to ask about a GPU that this process has a context on.
struct handle books_device(int gpu);

int books_close(int fd);
