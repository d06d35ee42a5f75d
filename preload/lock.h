// The lock on this process's books. It is never held while the driver allocates or frees, and no
// other process can wait for it.
#pragma once

int lock_books(void);
void unlock_books(const int *saved_errno);

// Holds the lock to the end of the block, and leaves errno as it was.
#define LOCKED __attribute__((cleanup(unlock_books), unused)) const int locked = lock_books()
