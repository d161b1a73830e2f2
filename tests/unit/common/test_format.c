/* A bad manifest or index per rule. Each has a correct checksum, so that cannot catch it. */
#include "common/format/checkpoint_index.h"
#include "common/format/manifest.h"
#include "common/store/posix.h"
#include "tests/support/c/job.h"
#include "tests/support/c/tamper.h"

TestSuite(format, .init = fixture_begin, .fini = fixture_end);

typedef struct rule {
    const char *old;
    const char *replacement;
    ckptd_code code;
    const char *words;
} rule;

static const save_meta meta = {
    .epoch = 1, .sequence = 2, .writer = {"00000000000000aa"}, .lineage = 1, .step = 7, .ranks = 1};

/* Writes a checkpoint of "a", "b" and an alias "c" into the current folder. No chunk is decoded
 * here, so the pack holds zeros. */
static void write_checkpoint(folder *here)
{
    static const char pack[64];
    static index_writer writer;
    MUST(folder_open(".", here, &fixture_error));
    tamper_write("rank-00000-00000.pack", pack, sizeof pack);
    MUST(index_begin(&writer, here, 0, &meta, "auto", &fixture_error));
    ckptd_tensor tensor = {
        .name = "a", .dtype = CKPTD_INT32, .ndim = 1, .shape = (uint64_t[]){4}, .size_bytes = 16};
    index_add_tensor(&writer, &tensor);
    index_add_chunk(&writer, &(chunk_place){.offset = 0, .stored_bytes = 16}, false);
    tensor.name = "b";
    index_add_tensor(&writer, &tensor);
    index_add_chunk(&writer, &(chunk_place){.offset = 32, .stored_bytes = 16}, false);
    index_add_tensor(&writer, &(ckptd_tensor){.name = "c", .alias_of = "a"});
    index_add_pack(&writer, 0, &(file_record){.size_bytes = sizeof pack}, false);
    MUST(index_finish(&writer, &fixture_error));
    index_writer_free(&writer);
    manifest root;
    MUST(manifest_gather(posix_store(here), &root, &fixture_error));
    MUST(manifest_publish(here, &root, &fixture_error));
    manifest_free(&root);
}

static ckptd_code load_manifest(const folder *here)
{
    manifest root;
    TRY(manifest_read(posix_store(here), &root, &fixture_error));
    cr_assert(root.meta.step == 7 && root.totals.tensors == 3 && root.totals.raw_bytes == 32);
    manifest_free(&root);
    return CKPTD_OK;
}

static ckptd_code load_index(const folder *here)
{
    buffer text = tamper_read("rank-00000.jsonl");
    const file_record record = {text.size, hash_bytes(text.data, text.size)};
    buffer_free(&text);
    checkpoint_index loaded;
    ckptd_code code =
        checkpoint_index_load(posix_store(here), &record, 1, 0, &loaded, &fixture_error);
    code = code == CKPTD_OK
               ? checkpoint_index_check_packs(posix_store(here), &loaded, &fixture_error)
               : code;
    cr_assert(code != CKPTD_OK || checkpoint_index_find(&loaded, "c")->entry.size_bytes == 16);
    checkpoint_index_free(&loaded);
    return code;
}

static void try_rules(const char *path, ckptd_code (*load)(const folder *), const rule *rules,
                      size_t count)
{
    folder here;
    write_checkpoint(&here);
    MUST(load(&here));
    buffer sound = tamper_read(path);
    for (const rule *each = rules; each < rules + count; each++) {
        tamper_edit(path, each->old, each->replacement);
        fixture_error = (ckptd_error){0};
        const ckptd_code code = load(&here);
        cr_expect(code == each->code && strstr(fixture_error.message, each->words) != NULL,
                  "%s gave %s: %s", each->replacement, ckptd_code_name(code),
                  fixture_error.message);
        tamper_write(path, sound.data, sound.size);
    }
    buffer_free(&sound);
    folder_close(&here);
}

Test(format, manifest_rules)
{
    static const rule rules[] = {
        {"\"features\"", "\"unknown\":1,\"features\"", CKPTD_OK, ""},
        {"\"ckptd\"", "\"other\"", CKPTD_ERR_DAMAGED, "\"format\""},
        {"\"version\":2", "\"version\":1", CKPTD_OK, ""},
        {"\"version\":2", "\"version\":0", CKPTD_ERR_DAMAGED, "\"version\""},
        {"\"version\":2", "\"version\":3", CKPTD_ERR_UNSUPPORTED, "version 3"},
        {"\"commit\":0", "\"commit\":-1", CKPTD_ERR_DAMAGED, "\"commit\""},
        {"\"commit\":0", "\"run\":{\"id\":\"x\"}", CKPTD_ERR_DAMAGED, "\"id\""},
        {"\"features\":[]", "\"features\":[\"x\"]", CKPTD_ERR_UNSUPPORTED, "feature 'x'"},
        {"\"features\":[]", "\"features\":1", CKPTD_ERR_DAMAGED, "\"features\""},
        {"\"step\":7", "\"step\":-7", CKPTD_ERR_DAMAGED, "\"step\""},
        {"\"step\":7", "\"step\":7,\"step\":8", CKPTD_ERR_DAMAGED, "same key twice"},
        {"00000000000000aa", "aa", CKPTD_ERR_DAMAGED, "\"writer\""},
        {"\"ranks\":1", "\"ranks\":0", CKPTD_ERR_DAMAGED, "\"ranks\""},
        {"\"ranks\":1", "\"ranks\":2", CKPTD_ERR_DAMAGED, "one per rank"},
        {"\"ranks\":1", "\"ranks\":4294967297", CKPTD_ERR_DAMAGED, "\"ranks\""},
        {"\"totals\"", "\"sums\"", CKPTD_ERR_DAMAGED, "\"totals\""},
        {"\"hash\":\"", "\"hash\":\"0", CKPTD_ERR_DAMAGED, "\"hash\""},
    };
    try_rules("manifest.json", load_manifest, rules, COUNT_OF(rules));
}

Test(format, index_rules)
{
    static const rule rules[] = {
        {"\"dtype\"", "\"unknown\":1,\"dtype\"", CKPTD_OK, ""},
        {"\"int32\"", "\"int3\"", CKPTD_ERR_UNSUPPORTED, "dtype 'int3'"},
        {"\"tensor\":\"b\"", "\"tensor\":\"a\"", CKPTD_ERR_DAMAGED, "duplicate name"},
        {"\"tensor\":\"b\"", "\"tensor\":\"\"", CKPTD_ERR_DAMAGED, "a name of"},
        {"[4]", "[-4]", CKPTD_ERR_DAMAGED, "\"shape\""},
        {"[4]", "[4294967296,4294967296]", CKPTD_ERR_DAMAGED, "past the limit"},
        {"[4]", "[40000000]", CKPTD_ERR_DAMAGED, "as many as"},
        {"[4]", "[0]", CKPTD_ERR_DAMAGED, "as many as"},
        {"[4]", "[4],\"part\":\"range\",\"offset\":[0],\"extent\":[2]", CKPTD_ERR_DAMAGED,
         "leave a gap"},
        {"[4]", "[4],\"part\":\"range\",\"offset\":[1],\"extent\":[4]", CKPTD_ERR_DAMAGED,
         "outside its shape"},
        {"[4]", "[4],\"part\":\"box\",\"offset\":[],\"extent\":[4]", CKPTD_ERR_DAMAGED, "\"part\""},
        {"\"chunks\"", "\"group\":0,\"sample\":\"\",\"other\"", CKPTD_ERR_DAMAGED,
         "0 ranks of its group wrote it"},
        {"[0,32,16,", "[0,32,", CKPTD_ERR_DAMAGED, "\"chunks\""},
        {"[0,32,16,", "[0,32,4294967312,", CKPTD_ERR_DAMAGED, "\"chunks\""},
        {"[0,32,16,", "[0,15,16,", CKPTD_ERR_DAMAGED, "overlaps"},
        {"[0,32,16,", "[0,49,16,", CKPTD_ERR_DAMAGED, "in no pack"},
        {"[0,32,16,", "[1,32,16,", CKPTD_ERR_DAMAGED, "in no pack"},
        {"\"alias_of\":\"a\"", "\"alias_of\":\"z\"", CKPTD_ERR_DAMAGED, "alias 'c'"},
        {"\"alias_of\":\"a\"", "\"alias_of\":\"c\"", CKPTD_ERR_DAMAGED, "alias 'c'"},
        {"\"pack\":0", "\"pack\":1", CKPTD_ERR_DAMAGED, "the next number"},
        {"\"size\":64", "\"size\":65", CKPTD_ERR_DAMAGED, "64 bytes instead of 65"},
        {"{\"pack\"", "{pack", CKPTD_ERR_DAMAGED, "line 5"},
    };
    try_rules("rank-00000.jsonl", load_index, rules, COUNT_OF(rules));
}
