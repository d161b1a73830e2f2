#include "tests/integration/suite.h"

#include "tests/support/c/failpoints.h"

test_state state;

void suite_begin(void)
{
    fixture_begin();
    state = state_small();
}

void suite_begin_with_failpoints(void)
{
    failpoints_begin();
    state = state_small();
}

void suite_end(void)
{
    state_free(&state);
    failpoints_end();
}

ckptd *suite_open_keeping(uint64_t keep_last)
{
    ckptd_options options = job_options();
    options.keep_last = keep_last;
    return job_open("run", &options);
}

void suite_close_and_end(ckptd *handle)
{
    failpoint_clear(FAILPOINT_STALL);
    ckptd_close(handle, NULL);
    suite_end();
}
