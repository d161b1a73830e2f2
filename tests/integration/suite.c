#include "tests/integration/suite.h"

#include "tests/support/c/rig.h"

test_state state;

void suite_begin(void)
{
    fixture_begin();
    state = state_small();
}

void suite_begin_rigged(void)
{
    rig_begin();
    state = state_small();
}

void suite_end(void)
{
    state_free(&state);
    rig_end();
}

ckptd *suite_open_keeping(uint64_t keep_last)
{
    ckptd_options options = job_options();
    options.keep_last = keep_last;
    return job_open("run", &options);
}

void suite_close_and_end(ckptd *handle)
{
    rig_clear(RIG_STALL);
    ckptd_close(handle, NULL);
    suite_end();
}
