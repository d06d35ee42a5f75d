// The library's only output: a line on stderr for a process's first refusal, and one the first time
// that its compute share cannot be held as it should.
#pragma once

#include <stdint.h>

struct text {
    char s[48];
};

void report(const char *format, ...) __attribute__((format(printf, 1, 2)));
void report_share(const char *text);
void report_after_fork(void);

struct text size_text(uint64_t bytes);
struct text uuid_text(const uint8_t *uuid);
