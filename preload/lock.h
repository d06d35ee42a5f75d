// The lock on this process's books. It is never held while the driver allocates or frees, and no
// other process can wait for it.
#pragma once

#include <stdbool.h>

int lock_books(void);
void unlock_books(const int *saved_errno);

// Holds the lock to the end of the block, and leaves errno as it was.
#define LOCKED __attribute__((cleanup(unlock_books), unused)) const int locked = lock_books()

// True in a child that still has its parent's books: after vfork, and in a fork handler that runs
// before ours. The lock may then belong to a thread that does not exist here.
bool lock_is_inherited(void);
