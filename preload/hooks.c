// The ways into the hooks. Each has two entries: the exported one, for programs that link the
// driver, goes on to the next definition, which may be a user's wrapper; the other is handed out in
// place of the driver's own address, and goes straight there.
#include "hooks.h"

#include "lanes.h"
#include "next.h"
#include "symbols.h"
#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>

#define INDEX(symbol, ...) HOOK_##symbol,
enum hook {
    HOOKS(INDEX) HOOK_COUNT,
};

#define ONE(...) +1 // NOLINT(bugprone-macro-parentheses): a term of a sum
enum {
    FIRST_SHARE_HOOK = 0 MEMORY_HOOKS(ONE),
    PER_THREAD_FLAG = 2,
};

enum route {
    TO_NEXT,
    TO_DRIVER,
};

// No pointers, so that loading the library has nothing here to relocate.
#define ROW(symbol, name, since, flags, handler) {#symbol, #name, since, flags},
static const struct {
    char symbol[38], name[38];
    uint16_t since, flags;
} rows[] = {HOOKS(ROW)};

static _Atomic(cuda_function *) targets[HOOK_COUNT][2];

// Set while a hook runs, so that a wrapper which leads from one entry to the other counts once.
static _Thread_local bool inside __attribute__((tls_model("initial-exec")));

// The order of loading ignores RTLD_LOCAL. Only the loader knows whether a library that comes
// before the driver is in the caller's scope, so it is asked when there is such a library.
static void *next_in_scope(const char *symbol) {
    void *first = symbol_after_us(symbol);
    void *driver = symbol_in_driver(symbol);
    void *(*look_up)(void *, const char *) = next_function(NEXT_DLSYM);
    if (first == driver || !driver || !look_up)
        return first;
    void *global = look_up(RTLD_NEXT, symbol);
    look_up(RTLD_NEXT, "close"); // leaves no error for dlerror
    return global ? global : driver;
}

__attribute__((noinline)) static cuda_function *find_target(enum hook hook, enum route route) {
    cuda_function *function =
        (route == TO_NEXT ? next_in_scope : symbol_in_driver)(rows[hook].symbol);
    targets[hook][route] = function;
    return function;
}

static inline cuda_function *target(enum hook hook, enum route route) {
    cuda_function *function = atomic_load_explicit(&targets[hook][route], memory_order_relaxed);
    return function ? function : find_target(hook, route);
}

static bool is_wanted(enum hook hook) {
    return (int)hook < FIRST_SHARE_HOOK || lanes_wanted();
}

void hooks_forget_addresses(void) {
    driver_forget_addresses();
    for (int hook = 0; hook < HOOK_COUNT; hook++)
        targets[hook][TO_NEXT] = targets[hook][TO_DRIVER] = NULL;
}

__attribute__((always_inline)) static inline int enter(enum hook hook, enum route route,
                                                       int (*handler)(const struct cuda_call *),
                                                       struct cuda_call *call) {
    if (!(call->function = target(hook, route)))
        return CUDA_NOT_INITIALIZED;
    if (inside || !is_wanted(hook))
        return call_driver(call);
    call->per_thread = rows[hook].flags == PER_THREAD_FLAG;
    inside = true;
    int result = handler(call);
    inside = false;
    return result;
}

#define ENTRY(name, hook, route, handler)                                                          \
    int name(CUDA_PARAMS) {                                                                        \
        return enter(hook, route, handler,                                                         \
                     &(struct cuda_call){.args = {a, b, c, d, e, f, g, h, i, j, k}});              \
    }
#define ENTRIES(symbol, name, since, flags, handler)                                               \
    static ENTRY(linked_##symbol, HOOK_##symbol, TO_NEXT,                                          \
                 handler) static ENTRY(direct_##symbol, HOOK_##symbol, TO_DRIVER, handler)         \
        __attribute__((visibility("default"), alias("linked_" #symbol))) cuda_function(symbol);
HOOKS(ENTRIES)

static cuda_function *entry(enum hook hook, enum route route) {
#define CASE(symbol, ...)                                                                          \
    case HOOK_##symbol:                                                                            \
        return route == TO_NEXT ? linked_##symbol : direct_##symbol;
    switch (hook) {
        HOOKS(CASE)
    default:
        return NULL;
    }
}

static enum hook hook_named(const char *symbol) {
    enum hook hook = symbol[0] == 'c' && symbol[1] == 'u' ? 0 : HOOK_COUNT;
    while (hook < HOOK_COUNT && strcmp(rows[hook].symbol, symbol) != 0)
        hook++;
    return hook;
}

bool hooks_include(const char *name) {
    return hook_named(name) < HOOK_COUNT;
}

void *hooks_substitute(const char *name, void *address) {
    enum hook hook = hook_named(name);
    if (address == entry(hook, TO_NEXT) && !target(hook, TO_NEXT))
        return NULL;
    if (address == entry(hook, TO_NEXT) && target(hook, TO_NEXT) == target(hook, TO_DRIVER))
        address = target(hook, TO_DRIVER);
    if (address && address == target(hook, TO_DRIVER) && is_wanted(hook))
        return entry(hook, TO_DRIVER);
    return address;
}

// The driver picks the form for the caller's version. We learn which by asking it for each form we
// know, so a form that is newer than this library is left alone, never called with the wrong ABI.
int hook_get_proc_address(const struct cuda_call *call) {
    const char *name = (const char *)call->args[0];
    cuda_function **address = (cuda_function **)call->args[1];
    int result = call_driver(call);
    if (result != CUDA_SUCCESS || !name || !address || !*address)
        return result;
    for (enum hook hook = 0; hook < HOOK_COUNT; hook++) {
        if (strcmp(rows[hook].name, name) != 0 || !target(hook, TO_DRIVER) || !is_wanted(hook))
            continue;
        cuda_function *form = target(hook, TO_DRIVER);
        cuda_function *ask = target(HOOK_cuGetProcAddress, TO_DRIVER); // never a user's wrapper
        if (form != *address && ask)
            call_driver(&(struct cuda_call){ask, .args = {(uintptr_t)name, (uintptr_t)&form,
                                                          rows[hook].since, rows[hook].flags}});
        if (form == *address) {
            *address = entry(hook, TO_DRIVER);
            break;
        }
    }
    return result;
}
