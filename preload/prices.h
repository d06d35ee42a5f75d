// What each kind of launch costs in GPU time, learned by timing a few of them. Threads share an
// entry without a lock: a lost update only makes an estimate a little older.
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct price {
    _Atomic uint64_t key;
    _Atomic uint64_t amount; // what a launch is charged now
    _Atomic int64_t until_timed;
    _Atomic uint64_t mean, low;
    _Atomic bool guessed; // `low` is no real timing
    _Atomic bool was_far; // the last timing was far above the mean
    _Atomic uint8_t calm;
    _Atomic uint32_t unpriced; // launches before the first timing came in
    _Atomic uint64_t timings;
    _Atomic uint64_t steady; // how many of them in a row were close to `low`
};

struct prices {
    struct price entries[1 << 13];
};

// Finds or makes an entry. A full table forgets one.
struct price *prices_find(struct prices *prices, uint64_t key);

// Counts a launch, and returns whether it should be timed.
bool price_note_launch(struct price *price);
void price_schedule(struct price *price, uint64_t random);

// Whether so many launches have gone out unpriced that the next should wait for a timing.
bool price_is_overdue(const struct price *price);

struct lesson {
    uint64_t arrears; // owed for the unpriced launches
    bool interrupted;
};

// `stretch` is what pace_stretch says of the timing.
struct lesson price_learn(struct price *price, uint64_t timing, uint64_t stretch);
