#include "tests/support/c/job.h"

#include <inttypes.h>

#include "common/reader/reader.h"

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

ckptd_ticket job_save_with(ckptd *handle, const test_state *state, int64_t step,
                           ckptd_save_options options)
{
    ckptd_ticket ticket = 0;
    options.struct_size = sizeof options;
    state_fill(state, step);
    MUST(ckptd_save(handle, step, state->items, state->count, &options, &ticket, &fixture_error));
    return ticket;
}

ckptd_ticket job_save(ckptd *handle, const test_state *state, int64_t step)
{
    return job_save_with(handle, state, step, CKPTD_SAVE_OPTIONS_INIT);
}

ckptd_ticket job_save_in_memory(ckptd *handle, const test_state *state, int64_t step)
{
    return job_save_with(handle, state, step, (ckptd_save_options){.memory_only = 1});
}

void job_wait(ckptd *handle)
{
    MUST(ckptd_wait(handle, CKPTD_ALL_SAVES, &fixture_error));
}

void job_commit(ckptd *handle, const test_state *state, int64_t step)
{
    const ckptd_ticket ticket = job_save(handle, state, step);
    MUST(ckptd_wait(handle, ticket, &fixture_error));
}

static void expect_on_disk(const char *checkpoint, const test_state *state, int64_t step)
{
    ckptd_reader *reader = NULL;
    state_fill(state, -1);
    MUST(ckptd_reader_open(checkpoint, NULL, &reader, &fixture_error));
    MUST(ckptd_reader_read(reader, state->items, state->count, &fixture_error));
    ckptd_reader_close(reader);
    cr_assert(state_holds(state, step), "%s holds other bytes", checkpoint);
}

void job_expect_latest(ckptd *handle, const test_state *state, int64_t step)
{
    int64_t restored = -1;
    state_fill(state, -1);
    MUST(ckptd_restore(handle, state->items, state->count, NULL, &restored, &fixture_error));
    cr_assert_eq(restored, step, "restored step %" PRId64 ", not %" PRId64, restored, step);
    cr_assert(state_holds(state, step), "step %" PRId64 " came back with other bytes", step);
    if (job_stats(handle).restored_from_memory_bytes > 0) {
        ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
        options.has_step = 1;
        options.step = step;
        ckptd_reader *reader = NULL;
        MUST(ckptd_restore_begin(handle, &options, &reader, &fixture_error));
        checkpoint_reader_drop_cache(&reader->current);
        state_fill(state, -1);
        MUST(ckptd_reader_read(reader, state->items, state->count, &fixture_error));
        cr_assert(state_holds(state, step), "the disk holds other bytes than the slot");
        ckptd_reader_close(reader);
    }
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

void job_expect_run(const char *path, const test_state *state, const char *steps)
{
    job_expect_steps(path, steps);
    ckptd_listing *listing = NULL;
    MUST(ckptd_list(path, &listing, &fixture_error));
    for (size_t i = 0; i < ckptd_listing_count(listing); i++) {
        const ckptd_info *info = ckptd_listing_get(listing, i);
        MUST(job_verify(info->path));
        expect_on_disk(info->path, state, info->step);
    }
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
