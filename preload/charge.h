// One piece of video memory that this process pays for. Duplicated handles and exported
// descriptors share it, and it is refunded when the last of them goes.
#pragma once

#include "budget.h"
#include <stdlib.h>

struct charge {
    uint64_t bytes;
    int gpu;
    unsigned holders;
};

static inline struct charge *charge_hold(struct charge *charge) {
    if (charge)
        charge->holders++;
    return charge;
}

static inline void charge_drop(struct charge *charge) {
    if (charge && --charge->holders == 0) {
        budget_release(charge->gpu, charge->bytes);
        free(charge);
    }
}
