/* ckptd_export of checkpoints that were written from C. */
#include <unistd.h>

#include "common/util/size.h"
#include "tests/integration/suite.h"
#include "tests/support/c/tamper.h"

#define WEIGHTS "out/model.safetensors"

static ckptd_export_options options;

static void begin(void)
{
    fixture_begin();
    options = CKPTD_EXPORT_OPTIONS_INIT;
}

TestSuite(exporting, .init = begin, .fini = suite_end, .timeout = TEST_LIMIT_S);

static void save(void)
{
    ckptd *handle = job_open("run", NULL);
    job_commit(handle, &state, 1);
    job_close(handle);
}

static ckptd_code export_run(void)
{
    return ckptd_export("run", "out", &options, &fixture_error);
}

/* Checks that the file is the header, padded, and then the tensor's bytes. */
static void expect_file(const char *entry, const ckptd_tensor *tensor)
{
    buffer expected = {0};
    buffer_printf(&expected, "{\"__metadata__\":{\"format\":\"pt\"},%s}", entry);
    while (expected.size % 8 != 0) {
        buffer_append_text(&expected, " ");
    }
    const uint64_t length = expected.size;
    buffer_append(&expected, tensor->data, tensor->size_bytes);
    buffer actual = tamper_read(WEIGHTS);
    cr_assert_eq(actual.size, sizeof length + expected.size);
    cr_assert_eq(memcmp(actual.data, &length, sizeof length), 0);
    cr_assert_eq(memcmp(actual.data + sizeof length, expected.data, expected.size), 0);
    buffer_free(&actual);
    buffer_free(&expected);
}

Test(exporting, the_model_is_told_from_its_optimizer_and_may_exceed_the_window)
{
    state_add(&state, "net/layer/w%41", CKPTD_FLOAT32, 9000001);
    state_add(&state, "adam/m/layer/w", CKPTD_FLOAT32, 10);
    state_add(&state, "net/notes", CKPTD_BYTES, 10);
    state_add(&state, "position", CKPTD_INT64, 1);
    save();
    MUST(ckptd_export("run", "out", NULL, &fixture_error));
    expect_file(
        "\"layer.w%41\":{\"dtype\":\"F32\",\"shape\":[9000001],\"data_offsets\":[0,36000004]}",
        &state.items[0]);
    MUST_FAIL(export_run(), CKPTD_ERR_INVALID, WEIGHTS " exists already");
}

Test(exporting, a_key_chooses_among_several_and_the_empty_key_takes_all)
{
    state_add(&state, "actor/w", CKPTD_FLOAT32, 3);
    state_add(&state, "critic/w", CKPTD_FLOAT16, 3);
    save();
    MUST_FAIL(export_run(), CKPTD_ERR_INVALID, "as the key: 'actor', 'critic'");
    options.key = "crit";
    MUST_FAIL(export_run(), CKPTD_ERR_NOT_FOUND, "no tensor below 'crit'");
    options.key = "critic";
    MUST(export_run());
    expect_file("\"w\":{\"dtype\":\"F16\",\"shape\":[3],\"data_offsets\":[0,6]}", &state.items[1]);
    options.key = "";
    options.force = 1;
    options.max_shard_bytes = 12;
    MUST(export_run());
    cr_assert(tamper_holds("out/model.safetensors.index.json",
                           "\"critic.w\": \"model-00002-of-00002.safetensors\""));
    cr_assert_neq(access(WEIGHTS, F_OK), 0);
}

static void note_progress(void *user, uint64_t done_bytes, uint64_t total_bytes)
{
    *(bool *)user = done_bytes == total_bytes;
}

static int once_written(void *user)
{
    return *(bool *)user;
}

Test(exporting, an_interruption_or_a_bad_argument_leaves_nothing)
{
    state = state_small();
    save();
    bool is_written = false;
    options.hooks = (ckptd_hooks){NULL, once_written, note_progress, &is_written};
    MUST_FAIL(export_run(), CKPTD_ERR_INTERRUPTED, "interrupted");
    cr_assert_eq(rmdir("out"), 0);
    options = CKPTD_EXPORT_OPTIONS_INIT;
    options.has_step = 1;
    MUST_FAIL(export_run(), CKPTD_ERR_NOT_FOUND, "step 0");
    options.dtype = CKPTD_INT8;
    MUST_FAIL(export_run(), CKPTD_ERR_INVALID, "not int8");
    cr_assert_eq(ckptd_export(NULL, "out", NULL, NULL), CKPTD_ERR_INVALID);
    cr_assert_eq(ckptd_export("run", NULL, NULL, NULL), CKPTD_ERR_INVALID);
    cr_assert_neq(access("out", F_OK), 0);
}

Test(exporting, an_attached_file_cannot_lie_outside_the_folder)
{
    static const char *const names[] = {"%files/../x", "%files/a/%2E%2E/%2E%2E/x", "%files//x",
                                        "%files/", "%files/%00"};
    state_add(&state, "model/w", CKPTD_FLOAT32, 2);
    state_add(&state, "notes", CKPTD_BYTES, 2);
    const char *own_name = state.items[1].name;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        state.items[1].name = names[i];
        save();
        MUST_FAIL(export_run(), CKPTD_ERR_DAMAGED, "not the name of a file inside");
    }
    state.items[1].name = own_name;
    cr_assert(access("x", F_OK) != 0 && access("out", F_OK) != 0);
}
