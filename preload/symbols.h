// Finds functions in the loaded libraries by reading their symbol tables. The library stands in
// front of dlsym and dlvsym, so it cannot use them to find the real ones. This way also loads
// nothing, needs no libdl and leaves dlerror alone.
#pragma once

// The first definition in a library that was loaded after this one, or NULL.
void *symbol_after_us(const char *name);

// The same for a function of libc's, which is never unloaded. It takes no lock and calls nothing,
// so it works in a signal handler, after a fork, and while a sanitizer is still setting up its
// wrappers.
void *symbol_at_start(const char *name);

// The definition in libcuda.so.1, or NULL if that is not loaded.
void *symbol_in_driver(const char *name);
