#include "tests/support/job.h"

#include <inttypes.h>

ckptd_options job_options(void)
{
    ckptd_options options = CKPTD_OPTIONS_INIT;
    options.hooks = fixture_hooks();
    return options;
}

ckptd *job_open(const char *path, const ckptd_options *options)
{
    const ckptd_options usual = job_options();
    ckptd *handle = NULL;
    MUST(ckptd_open(path, options != NULL ? options : &usual, &handle, &fixture_error));
    return handle;
}

void job_close(ckptd *handle)
{
    MUST(ckptd_close(handle, &fixture_error));
}

ckptd_stats job_stats(ckptd *handle)
{
    ckptd_stats stats = CKPTD_STATS_INIT;
    ckptd_get_stats(handle, &stats);
    return stats;
}

ckptd_ticket job_save(ckptd *handle, const test_state *state, int64_t step)
{
    ckptd_ticket ticket = 0;
    state_fill(state, step);
    MUST(ckptd_save(handle, step, state->items, state->count, NULL, &ticket, &fixture_error));
    return ticket;
}

void job_commit(ckptd *handle, const test_state *state, int64_t step)
{
    const ckptd_ticket ticket = job_save(handle, state, step);
    MUST(ckptd_wait(handle, ticket, &fixture_error));
}

void job_expect_latest(ckptd *handle, const test_state *state, int64_t step)
{
    int64_t restored = -1;
    state_fill(state, -1);
    MUST(ckptd_restore(handle, state->items, state->count, NULL, &restored, &fixture_error));
    cr_assert_eq(restored, step, "restored step %" PRId64 ", not %" PRId64, restored, step);
    cr_assert(state_holds(state, step), "step %" PRId64 " came back with other bytes", step);
}

void job_expect_steps(const char *path, const char *steps)
{
    ckptd_listing *listing = NULL;
    MUST(ckptd_list(path, &listing, &fixture_error));
    buffer found = {0};
    for (size_t i = 0; i < ckptd_listing_count(listing); i++) {
        buffer_printf(&found, "%s%" PRId64, i > 0 ? " " : "", ckptd_listing_get(listing, i)->step);
    }
    const char *text = found.data != NULL ? found.data : "";
    cr_assert_eq(strcmp(text, steps), 0, "%s has the steps '%s', not '%s'", path, text, steps);
    buffer_free(&found);
    ckptd_listing_free(listing);
}

ckptd_code job_verify(const char *path)
{
    ckptd_reader *reader = NULL;
    TRY(ckptd_reader_open(path, NULL, &reader, &fixture_error));
    const ckptd_code code = ckptd_reader_verify(reader, &fixture_error);
    ckptd_reader_close(reader);
    return code;
}
