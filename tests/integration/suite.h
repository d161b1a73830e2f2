/* The beginning and end that most suites here share. Each test has a process of its own. */
#ifndef CKPTD_TESTS_INTEGRATION_SUITE_H
#define CKPTD_TESTS_INTEGRATION_SUITE_H

#include "tests/support/c/job.h"

extern test_state state;

/* Begins the fixture, with the real daemon or the one with failpoints, and makes `state` the small
 * one. */
void suite_begin(void);
void suite_begin_with_failpoints(void);

void suite_end(void);

/* Opens "run". */
ckptd *suite_open_keeping(uint64_t keep_last);

/* Lets a stalled daemon go on, closes the handle whatever the result, and ends. */
void suite_close_and_end(ckptd *handle);

#endif
