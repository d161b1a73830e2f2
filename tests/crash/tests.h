/* The crash tests. Each prints its counts, and complains of the first case that fails. */
#ifndef CKPTD_TESTS_CRASH_TESTS_H
#define CKPTD_TESTS_CRASH_TESTS_H

#include "tests/crash/history.h"

typedef struct effort {
    bool full;       /* every case, rather than those that CI has time for */
    unsigned thin;   /* CI's strides are this many times wider, as under a sanitizer */
    uint64_t seed;   /* chooses among strided cases, and drives the soak */
    uint64_t rounds; /* of the soak */
} effort;

extern effort asked;

/* The distance between cases, for a sweep that CI runs with `usual`. */
unsigned effort_stride(unsigned usual);

bool test_failing_calls(void);
bool test_failing_memory(void);
bool test_kills(void);
bool test_power_loss(void);
bool test_names(void);
bool test_ranks(void);
bool test_power_loss_of_ranks(void);
bool test_lone_files(void);
bool test_captures(void);
bool test_power_loss_of_lone_files(void);
bool test_power_loss_of_captures(void);
bool test_lost_syncs(void);
bool test_damage(void);
bool test_without_syncs(void);
bool test_without_checksums(void);
bool test_full_disk(void);
bool test_hung_folder(void);
bool test_soak(void);

#endif
