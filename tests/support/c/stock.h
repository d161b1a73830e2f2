/* Stock files of a test's state, in steps that must succeed. */
#ifndef CKPTD_TESTS_SUPPORT_C_STOCK_H
#define CKPTD_TESTS_SUPPORT_C_STOCK_H

#include "tests/support/c/job.h"

ckptd *stock_open(void);

/* The format is a zip if the path has ".pt" in it, and a pickle is then put before the tensors. */
ckptd_code stock_save(ckptd *handle, ckptd_stock_file target, const ckptd_tensor *tensors,
                      size_t count, ckptd_ticket *ticket);

/* Verifies what is at `path`, and reads the tensors from it, below `key` unless that is NULL. */
void stock_read(const char *path, const char *key, const ckptd_tensor *tensors, size_t count);

/* stock_read, and that the state then holds the seed's bytes. */
void stock_expect(const char *path, const char *key, const test_state *state, int64_t seed);

#endif
