/* A checkpoint's files cannot make a reader open a path outside their folder, or take more memory
 * than they justify. Every change is sealed again, so no checksum stands in for these checks. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "common/codec/chunk.h"
#include "common/format/manifest.h"
#include "common/store/posix.h"
#include "tests/integration/limits/watch.h"
#include "tests/support/c/tamper.h"

#define CHECKPOINT "run/000001-step-1"
#define MANIFEST CHECKPOINT "/manifest.json"
#define INDEX CHECKPOINT "/rank-00000.jsonl"
#define PACK CHECKPOINT "/rank-00000-00000.pack"
#define SIDE_FILE CHECKPOINT "/side"
#define TERABYTE (1024 * GIB)

static const char *const members[] = {MANIFEST, INDEX, PACK, SIDE_FILE};

static folder checkpoint;
static manifest original;
static buffer original_index;

static void begin(void)
{
    watch_begin();
    ckptd *handle = job_open("run", NULL);
    ckptd_save_options options = CKPTD_SAVE_OPTIONS_INIT;
    options.files = &(ckptd_file){"side", "secret", 6};
    options.file_count = 1;
    state_fill(&watch_small, 1);
    MUST(ckptd_save(handle, 1, watch_small.items, watch_small.count, &options, NULL,
                    &fixture_error));
    job_close(handle);
    MUST(folder_open(CHECKPOINT, &checkpoint, &fixture_error));
    MUST(manifest_read(posix_store(&checkpoint), &original, &fixture_error));
    original_index = tamper_read(INDEX);
}

static void end(void)
{
    buffer_free(&original_index);
    manifest_free(&original);
    folder_close(&checkpoint);
    watch_end();
}

TestSuite(files, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static void publish_index(file_record record)
{
    original.indexes[0] = record;
    MUST(manifest_publish(&checkpoint, &original, &fixture_error));
}

static void adopt_index(void)
{
    buffer text = tamper_read(INDEX);
    publish_index((file_record){text.size, hash_bytes(text.data, text.size)});
    buffer_free(&text);
}

/* One change to the index as it was saved. */
static void edit_index(const char *old, const char *replacement)
{
    tamper_write(INDEX, original_index.data, original_index.size);
    tamper_edit(INDEX, old, replacement);
    adopt_index();
}

static void expect_refused(uint64_t cap_bytes, ckptd_code code, const char *words)
{
    const watch_cap cap = watch_cap_on(getpid(), cap_bytes);
    MUST_FAIL(job_verify(CHECKPOINT), code, words);
    watch_uncap(&cap);
}

static int watch_outside(void)
{
    const int fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    cr_assert_geq(inotify_add_watch(fd, "outside", IN_OPEN), 0);
    return fd;
}

/* It then opens the file itself, to show that it would have noticed. */
static void expect_never_opened(int fd)
{
    char events[4096];
    cr_assert_eq(read(fd, events, sizeof events), -1, "the file outside was opened");
    close(open("outside", O_RDONLY | O_CLOEXEC));
    cr_assert_gt(read(fd, events, sizeof events), 0);
    close(fd);
}

Test(files, a_side_files_name_cannot_lead_outside)
{
    tamper_write("outside", "secret", 6);
    cr_assert_eq(symlink("../..", CHECKPOINT "/up"), 0);
    char here[PATH_MAX];
    char absolute[PATH_MAX + 16];
    snprintf(absolute, sizeof absolute, "\"%s/outside\"", getcwd(here, sizeof here));
    const char *const names[] = {"\"../../outside\"",
                                 "\"\\u002e\\u002e\\u002f..\\/outside\"",
                                 "\"up/outside\"",
                                 absolute,
                                 "\"..\"",
                                 "\"\""};
    const int fd = watch_outside();
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        edit_index("\"side\"", names[i]);
        expect_refused(4 * MIB, CKPTD_ERR_DAMAGED, "a plain name");
    }
    expect_never_opened(fd);
    edit_index("\"side\"", "\"side\"");
    MUST(job_verify(CHECKPOINT));
}

Test(files, a_link_is_not_followed)
{
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        cr_assert_eq(rename(members[i], "outside"), 0);
        cr_assert_eq(symlink("../../outside", members[i]), 0);
        const int fd = watch_outside();
        expect_refused(4 * MIB, CKPTD_ERR_IO, "is a symbolic link");
        expect_never_opened(fd);
        cr_assert_eq(rename("outside", members[i]), 0);
    }
    MUST(job_verify(CHECKPOINT));
}

Test(files, a_fifo_or_folder_is_not_read)
{
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        cr_assert_eq(rename(members[i], "aside"), 0);
        cr_assert_eq(mkfifo(members[i], 0600), 0);
        expect_refused(4 * MIB, CKPTD_ERR_DAMAGED, "is not a regular file");
        cr_assert(unlink(members[i]) == 0 && mkdir(members[i], 0700) == 0);
        expect_refused(4 * MIB, CKPTD_ERR_DAMAGED, "is not a regular file");
        cr_assert(rmdir(members[i]) == 0 && rename("aside", members[i]) == 0);
    }
    MUST(job_verify(CHECKPOINT));
}

Test(files, vast_shapes_and_sizes)
{
    static const char *const edits[][3] = {
        {"[20000]", "[68719476736]", "as many as the tensor's size needs"},
        {"[20000]", "[68719476737]", "past the limit"},
        {"[20000]", "[4294967296,4294967296,20000]", "past the limit"},
        {"[20000]", "[1e300]", "a whole number"},
        {"[[0,0,", "[[4294967295,0,", "is in no pack"},
        {"[[0,0,", "[[0,0,99999", "possible packs and sizes"},
        {"\"size\":6,", "\"size\":67108865,", "limits for side files"},
        {"\"size\":6,", "\"size\":67108864,", "6 bytes instead of 67108864"},
        {"{\"pack\":0,\"size\":", "{\"pack\":0,\"size\":999999999", "bytes instead of"},
        {"{\"pack\":0", "{\"pack\":4000000000", "the next number"},
    };
    for (size_t i = 0; i < COUNT_OF(edits); i++) {
        edit_index(edits[i][0], edits[i][1]);
        expect_refused(4 * MIB, CKPTD_ERR_DAMAGED, edits[i][2]);
    }
}

Test(files, vast_totals_take_no_memory)
{
    original.totals = (index_totals){.tensors = GIB, .raw_bytes = GIB, .stored_bytes = GIB};
    MUST(manifest_publish(&checkpoint, &original, &fixture_error));
    const watch_cap cap = watch_cap_on(getpid(), 32 * MIB);
    ckptd *handle = job_open("run", NULL);
    job_expect_latest(handle, &watch_small, 1);
    MUST(ckptd_prepare(handle, watch_small.items, watch_small.count, 0, &fixture_error));
    cr_assert_leq(job_stats(handle).slot_bytes, 8 * MIB);
    job_close(handle);
    watch_uncap(&cap);
}

Test(files, sparse_files_of_a_terabyte)
{
    cr_assert_eq(truncate(INDEX, TERABYTE), 0);
    publish_index((file_record){.size_bytes = TERABYTE});
    expect_refused(32 * MIB, CKPTD_ERR_DAMAGED, "is too long");
    cr_assert_eq(truncate(MANIFEST, TERABYTE), 0);
    expect_refused(4 * MIB, CKPTD_ERR_DAMAGED, "larger than 16.0 MiB");
}

/* `start`, and then `item` again and again, to about that size. */
static buffer repeat(const char *start, const char *item, size_t size_bytes, const char *rest)
{
    buffer text = {0};
    buffer_append_text(&text, start);
    while (text.size < size_bytes) {
        buffer_append_text(&text, item);
    }
    buffer_append_text(&text, rest);
    return text;
}

/* A parsed value takes 40 times the room of "0,". */
Test(files, dense_json)
{
    buffer text = repeat("[", "0,", INDEX_MAX_LINE_BYTES - KIB, "0]");
    edit_index("[20000]", text.data);
    buffer_free(&text);
    expect_refused(64 * MIB, CKPTD_ERR_DAMAGED, "too many values");
    text = repeat("\"x\":[", "0,", MANIFEST_MAX_BYTES - KIB, "0],\"features\"");
    tamper_edit(MANIFEST, "\"features\"", text.data);
    buffer_free(&text);
    expect_refused(64 * MIB, CKPTD_ERR_DAMAGED, "too many values");
}

Test(files, line_length)
{
    static const char start[] = "{\"tensor\":\"bias\"";
    const size_t line_bytes = strcspn(strstr(original_index.data, start), "\n") + 1;
    for (size_t over = 0; over < 2; over++) {
        buffer text =
            repeat(start, " ", strlen(start) + INDEX_MAX_LINE_BYTES - line_bytes + over, "");
        edit_index(start, text.data);
        buffer_free(&text);
        if (over == 0) {
            MUST(job_verify(CHECKPOINT));
        }
    }
    expect_refused(32 * MIB, CKPTD_ERR_DAMAGED, "is too long");
}

Test(files, tensor_count)
{
    buffer text = {0};
    for (size_t i = watch_small.count; i <= CKPTD_MAX_TENSORS; i++) {
        buffer_printf(&text, "{\"tensor\":\"%zu\",\"alias_of\":\"bias\"}\n", i);
    }
    buffer_append_text(&text, "{\"totals\"");
    edit_index("{\"totals\"", text.data);
    buffer_free(&text);
    expect_refused(128 * MIB, CKPTD_ERR_LIMIT, "over 500000 tensors");
}

Test(files, rank_count)
{
    tamper_edit(MANIFEST, "\"ranks\":1", "\"ranks\":100000");
    expect_refused(4 * MIB, CKPTD_ERR_DAMAGED, "one per rank");

    manifest most = original;
    most.indexes = calloc(CKPTD_MAX_RANKS + 1, sizeof *most.indexes);
    most.meta.ranks = CKPTD_MAX_RANKS;
    MUST(manifest_publish(&checkpoint, &most, &fixture_error));
    manifest parsed;
    MUST(manifest_read(posix_store(&checkpoint), &parsed, &fixture_error));
    manifest_free(&parsed);
    most.meta.ranks++;
    MUST(manifest_publish(&checkpoint, &most, &fixture_error));
    free(most.indexes);
    expect_refused(64 * MIB, CKPTD_ERR_DAMAGED, "from 1 to 100000");
}

Test(files, the_largest_tensors_index_is_read)
{
    static index_writer writer;
    const ckptd_tensor tensor = {.name = watch_repeat('\n', CKPTD_MAX_NAME_BYTES),
                                 .dtype = CKPTD_INT8,
                                 .ndim = 1,
                                 .shape = (uint64_t[]){CKPTD_MAX_TENSOR_BYTES},
                                 .size_bytes = CKPTD_MAX_TENSOR_BYTES};
    MUST(index_begin(&writer, &checkpoint, 0, &original.meta, "auto", &fixture_error));
    index_add_tensor(&writer, &tensor);
    for (uint64_t at = 0; at < tensor.size_bytes; at += CHUNK_BYTES) {
        index_add_chunk(&writer, &(chunk_place){.offset = at, .stored_bytes = CHUNK_BYTES}, false);
    }
    index_add_pack(&writer, 0, &(file_record){.size_bytes = tensor.size_bytes}, false);
    MUST(index_finish(&writer, &fixture_error));
    index_writer_free(&writer);
    adopt_index();
    cr_assert_eq(truncate(PACK, (off_t)tensor.size_bytes), 0);

    const watch_cap cap = watch_cap_on(getpid(), 64 * MIB);
    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open(CHECKPOINT, NULL, &reader, &fixture_error));
    cr_assert_eq(ckptd_reader_entry(reader, 0)->size_bytes, tensor.size_bytes);
    ckptd_reader_close(reader);
    watch_uncap(&cap);
}
