// The library's only output: one line on stderr, for a process's first refusal.
#pragma once

#include <stdint.h>

struct text {
    char s[48];
};

void report(const char *format, ...) __attribute__((format(printf, 1, 2)));
void report_after_fork(void);

struct text size_text(uint64_t bytes);
struct text uuid_text(const uint8_t *uuid);
