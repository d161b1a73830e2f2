/* What one save may hold. At a limit it is saved and read back. Just past it, both the library and,
 * for a client that checks nothing, the daemon refuse it. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/integration/limits/raw.h"
#include "tests/integration/limits/watch.h"

static ckptd *handle;
static peer client;
static test_state state;
static ckptd_save_options options;

static void begin(void)
{
    watch_begin();
    handle = job_open("run", NULL);
    peer_connect(&client);
    MUST(peer_open_run(&client, "unchecked"));
    options = CKPTD_SAVE_OPTIONS_INIT;
}

static void end(void)
{
    ckptd_close(handle, NULL);
    peer_close(&client);
    state_free(&state);
    watch_end();
}

TestSuite(save_limits, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

/* From the disk, since a handle would restore from its slot. The caller closes the reader. */
static ckptd_reader *expect_round_trip(int64_t step)
{
    state_fill(&state, 1);
    MUST(ckptd_save(handle, step, state.items, state.count, &options, NULL, &fixture_error));
    MUST(ckptd_wait(handle, CKPTD_ALL_SAVES, &fixture_error));
    state_fill(&state, 2);
    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open("run", NULL, &reader, &fixture_error));
    MUST(ckptd_reader_read(reader, state.items, state.count, &fixture_error));
    cr_assert(state_holds(&state, 1));
    cr_assert_eq(ckptd_reader_count(reader), state.count);
    cr_assert_eq(ckptd_reader_info(reader)->step, step);
    return reader;
}

static void expect_library_refuses(int64_t step, ckptd_code code, const char *words)
{
    const watch_cap cap = watch_cap_on(getpid(), 8 * MIB);
    ckptd_ticket ticket = 0;
    MUST_FAIL(ckptd_save(handle, step, state.items, state.count, &options, &ticket, &fixture_error),
              code, words);
    watch_uncap(&cap);
    cr_assert_eq(ticket, 0);
}

/* A table is read on the run's thread, so its refusal follows a reply that took the save. */
static void expect_slot_refused(peer_slot slot, const char *fields, ckptd_code code,
                                const char *words)
{
    const watch_cap cap = watch_cap_on(watch_daemon, 8 * MIB);
    const ckptd_code reply = raw_save(&client, &slot, fields);
    MUST_FAIL(reply != CKPTD_OK ? reply : peer_hear(&client), code, words);
    watch_uncap(&cap);
    close(slot.fd);
    job_expect_steps("unchecked", "");
}

static void expect_daemon_refuses(const char *fields, ckptd_code code, const char *words)
{
    expect_slot_refused(peer_make_slot(&state, true), fields, code, words);
}

/* A name that no other number has. Quotes take twice their room in a message. */
static const char *numbered(size_t number, char letter, size_t length)
{
    char *name = watch_repeat(letter, length);
    name[snprintf(name, length, "%07zu", number)] = letter;
    return name;
}

Test(save_limits, tensors)
{
    /* Names this long bring the table close to its own limit, which is the worst case. */
    char name[88];
    for (int i = 0; i < CKPTD_MAX_TENSORS; i++) {
        snprintf(name, sizeof name, "%087d", i);
        state_add(&state, name, CKPTD_FLOAT32, 2);
    }
    ckptd_reader_close(expect_round_trip(1));
    watch_expect_peak(256 * MIB);

    state_add(&state, "one more", CKPTD_FLOAT32, 2);
    expect_library_refuses(2, CKPTD_ERR_LIMIT, "500001 tensors");
    const peer_slot slot = peer_make_slot(&watch_small, true);
    const slot_table_header header = {SLOT_TABLE_MAGIC, CKPTD_MAX_TENSORS + 1};
    cr_assert_eq(pwrite(slot.fd, &header, sizeof header, (off_t)slot.table_offset), sizeof header);
    expect_slot_refused(slot, "", CKPTD_ERR_LIMIT, "500001 tensors");
}

Test(save_limits, slot_table_size)
{
    /* The record, one dimension, and the name's NUL. */
    const size_t fixed_bytes = sizeof(slot_table_record) + sizeof(uint64_t) + 1;
    size_t length = 0;
    for (size_t left = SLOT_TABLE_MAX_BYTES - sizeof(slot_table_header); left > 0;) {
        length = size_min(left, 4 * KIB) - fixed_bytes;
        state_add(&state, numbered(state.count, 'n', length), CKPTD_INT8, 1);
        left -= fixed_bytes + length;
    }
    ckptd_reader_close(expect_round_trip(1));

    state.items[state.count - 1].name = watch_repeat('n', length + 1);
    expect_library_refuses(2, CKPTD_ERR_LIMIT, "the limit is 64.0 MiB");
    peer_slot slot = peer_make_slot(&watch_small, true);
    slot.table_bytes = SLOT_TABLE_MAX_BYTES + 1;
    cr_assert_eq(ftruncate(slot.fd, 2 * SLOT_TABLE_MAX_BYTES), 0);
    expect_slot_refused(slot, "", CKPTD_ERR_LIMIT, "larger than 64.0 MiB");
}

Test(save_limits, name_length)
{
    ckptd_tensor *tensor =
        state_add(&state, watch_repeat('"', CKPTD_MAX_NAME_BYTES), CKPTD_INT8, 9);
    ckptd_reader_close(expect_round_trip(1));
    tensor->name = watch_repeat('n', CKPTD_MAX_NAME_BYTES + 1);
    expect_library_refuses(2, CKPTD_ERR_LIMIT, "longer than 4096 bytes");
    expect_daemon_refuses("", CKPTD_ERR_LIMIT, "longer than 4096 bytes");
}

Test(save_limits, dimensions)
{
    uint64_t shape[CKPTD_MAX_DIMS + 1];
    for (size_t i = 0; i < COUNT_OF(shape); i++) {
        shape[i] = 1 + (i % 21 == 0);
    }
    state_add_shaped(&state, "most", CKPTD_FLOAT16, CKPTD_MAX_DIMS, shape);
    ckptd_reader_close(expect_round_trip(1));
    state_add_shaped(&state, "more", CKPTD_FLOAT16, CKPTD_MAX_DIMS + 1, shape);
    expect_library_refuses(2, CKPTD_ERR_LIMIT, "'more': it has 65 dimensions");
    expect_daemon_refuses("", CKPTD_ERR_LIMIT, "'more': it has 65 dimensions");
}

/* No machine that runs the tests has the bytes, so test_files.c reads the largest one's index. */
Test(save_limits, tensor_size)
{
    static const uint64_t shape[] = {CKPTD_MAX_TENSOR_BYTES + 1};
    ckptd_tensor *tensor = state_add(&state, "vast", CKPTD_INT8, 1);
    tensor->shape = shape;
    expect_daemon_refuses("", CKPTD_ERR_LIMIT, "256.0 GiB for one tensor");
    tensor->size_bytes = shape[0];
    expect_library_refuses(1, CKPTD_ERR_LIMIT, "256.0 GiB for one tensor");
}

Test(save_limits, step)
{
    state = state_small();
    ckptd_reader_close(expect_round_trip(CKPTD_MAX_STEP));
    expect_library_refuses(CKPTD_MAX_STEP + 1, CKPTD_ERR_INVALID, "not from 0 to 999999999999999");
}

static ckptd_metric metrics[CKPTD_MAX_METRICS + 1];
static const char *labels[CKPTD_MAX_LABELS + 1];
static ckptd_file files[CKPTD_MAX_FILES + 1];

/* The most of each, under the longest names. The arrays have one more ready. */
static void fill_options(uint64_t file_bytes)
{
    state = state_small();
    const char *data = watch_repeat('d', file_bytes + COUNT_OF(files));
    for (size_t i = 0; i < COUNT_OF(metrics); i++) {
        const char *name = numbered(i, '"', CKPTD_MAX_KEY_BYTES);
        metrics[i] = (ckptd_metric){name, -1e-300 / 3};
        labels[i % COUNT_OF(labels)] = name;
        files[i % COUNT_OF(files)] = (ckptd_file){name, data, file_bytes};
    }
    options.metrics = client.meta.metrics = metrics;
    options.metric_count = client.meta.metric_count = CKPTD_MAX_METRICS;
    options.labels = client.meta.labels = labels;
    options.label_count = client.meta.label_count = CKPTD_MAX_LABELS;
    options.files = files;
    options.file_count = CKPTD_MAX_FILES;
}

Test(save_limits, the_most_metrics_labels_and_side_files_fit_one_message)
{
    const uint64_t file_bytes = CKPTD_MAX_FILE_BYTES / CKPTD_MAX_FILES;
    fill_options(file_bytes);
    ckptd_reader *reader = expect_round_trip(1);
    const ckptd_info *info = ckptd_reader_info(reader);
    cr_assert_eq(info->metric_count, CKPTD_MAX_METRICS);
    cr_assert_eq(info->metrics[CKPTD_MAX_METRICS - 1].value, metrics[0].value);
    for (size_t i = 0; i < CKPTD_MAX_FILES; i++) {
        char *data = calloc(1, file_bytes);
        MUST(ckptd_reader_read_file(reader, files[i].name, data, &fixture_error));
        cr_assert_eq(memcmp(data, files[i].data, file_bytes), 0);
        free(data);
    }
    ckptd_reader_close(reader);
    ckptd_listing *listing = NULL;
    MUST(ckptd_list("run", &listing, &fixture_error));
    cr_assert_eq(ckptd_listing_get(listing, 0)->label_count, CKPTD_MAX_LABELS);
    ckptd_listing_free(listing);
}

Test(save_limits, one_more_metric_or_label)
{
    fill_options(1);
    client.meta.metric_count = ++options.metric_count;
    expect_library_refuses(1, CKPTD_ERR_LIMIT, "257 metrics");
    expect_daemon_refuses("", CKPTD_ERR_PROTOCOL, "257 metrics");
    client.meta.metric_count = --options.metric_count;
    client.meta.label_count = ++options.label_count;
    expect_library_refuses(1, CKPTD_ERR_LIMIT, "17 labels");
    expect_daemon_refuses("", CKPTD_ERR_PROTOCOL, "17 labels");
}

static void expect_both_refuse_files(ckptd_code code, const char *words)
{
    expect_library_refuses(1, code, words);
    buffer fields = {0};
    for (size_t i = 0; i < options.file_count; i++) {
        buffer_append_text(&fields, i == 0 ? ",\"files\":[{\"name\":" : ",{\"name\":");
        json_quote(&fields, files[i].name);
        buffer_printf(&fields, ",\"size\":%" PRIu64 "}", files[i].size_bytes);
    }
    buffer_append_text(&fields, "]");
    expect_daemon_refuses(fields.data, code, words);
    buffer_free(&fields);
}

Test(save_limits, one_more_side_file_or_byte)
{
    fill_options(CKPTD_MAX_FILE_BYTES / CKPTD_MAX_FILES);
    files[0].size_bytes++;
    expect_both_refuse_files(CKPTD_ERR_LIMIT, "over 64.0 MiB");
    options.file_count++;
    expect_both_refuse_files(CKPTD_ERR_LIMIT, "65 side files");
}

Test(save_limits, one_more_byte_in_a_key)
{
    fill_options(0);
    const char **names[] = {&metrics[0].name, &labels[0]};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        *names[i] = watch_repeat('k', CKPTD_MAX_KEY_BYTES + 1);
        expect_library_refuses(1, CKPTD_ERR_LIMIT, "over 200 bytes");
        expect_daemon_refuses("", CKPTD_ERR_PROTOCOL, "over 200 bytes");
        *names[i] = "short";
    }
    files[0].name = watch_repeat('k', CKPTD_MAX_KEY_BYTES + 1);
    expect_both_refuse_files(CKPTD_ERR_LIMIT, "over 200 bytes");
}

Test(save_limits, no_name_leads_out_of_the_run)
{
    fill_options(0);
    files[0].name = "../outside";
    expect_both_refuse_files(CKPTD_ERR_INVALID, "holds a \"/\"");
    labels[0] = "../outside";
    options.file_count = 0;
    expect_library_refuses(1, CKPTD_ERR_INVALID, "holds a \"/\"");
    expect_daemon_refuses("", CKPTD_ERR_PROTOCOL, "holds a \"/\"");
}
