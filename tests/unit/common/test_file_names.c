/* The rules for the names that users give to side files and labels. */
#include "common/format/meta.h"
#include "common/format/side_file.h"
#include "common/util/size.h"
#include "tests/support/c/fixture.h"

static ckptd_code check_side_file(const char *name)
{
    return side_file_check_all(&(ckptd_file){.name = name}, 1, &fixture_error);
}

static ckptd_code check_label(const char *name)
{
    return meta_check_label(name, &fixture_error);
}

Test(file_names, plain_ones_serve_for_both)
{
    static const char *const names[] = {"best", "config.json", "checkpoint-500", "a..b", "-rf",
                                        "a b",  "a\\b",        "\xc3\xa9poque",  "42",   "rank"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        MUST(check_side_file(names[i]));
        MUST(check_label(names[i]));
    }
}

Test(file_names, neither_may_be_hidden_a_path_or_unprintable)
{
    static const char *const rules[][2] = {
        {NULL, "has no name"},       {"", "has no name"},
        {".", "starts with"},        {"..", "starts with"},
        {".pending", "starts with"}, {"a/b", "holds a"},
        {"/a", "holds a"},           {"a/", "holds a"},
        {"a\nb", "not printable"},   {"\x1b[0m", "not printable"},
        {"\xff", "UTF-8"},           {"\xc0\xaf", "UTF-8"},
    };
    for (size_t i = 0; i < COUNT_OF(rules); i++) {
        MUST_FAIL(check_side_file(rules[i][0]), CKPTD_ERR_INVALID, rules[i][1]);
        MUST_FAIL(check_label(rules[i][0]), CKPTD_ERR_INVALID, rules[i][1]);
    }
}

Test(file_names, length_counts_bytes)
{
    char name[CKPTD_MAX_KEY_BYTES + 2] = "\xc3\xa9";
    memset(name + 2, 'n', CKPTD_MAX_KEY_BYTES - 2);
    MUST(check_side_file(name));
    MUST(check_label(name));
    name[CKPTD_MAX_KEY_BYTES] = 'n';
    MUST_FAIL(check_side_file(name), CKPTD_ERR_LIMIT, "over 200 bytes");
    MUST_FAIL(check_label(name), CKPTD_ERR_LIMIT, "over 200 bytes");
}

Test(file_names, each_avoids_the_formats_names_in_its_own_folder)
{
    static const char *const members[] = {"manifest.json", "rank-00000.jsonl",
                                          "rank-00007-00001.pack", "rank-x"};
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        MUST_FAIL(check_side_file(members[i]), CKPTD_ERR_INVALID, "the format uses such names");
    }
    MUST_FAIL(check_label("000042-step-1000"), CKPTD_ERR_INVALID,
              "like a checkpoint's default name");
    MUST(check_side_file("000042-step-1000"));
    MUST(check_label("step-1000"));
}

Test(file_names, side_files_differ_and_their_sizes_cannot_wrap_around)
{
    ckptd_file files[] = {{"a", NULL, 2}, {"b", NULL, 0}, {"a", NULL, 0}};
    MUST(side_file_check_all(files, 2, &fixture_error));
    MUST_FAIL(side_file_check_all(files, 3, &fixture_error), CKPTD_ERR_INVALID, "two side files");
    files[1].size_bytes = UINT64_MAX;
    MUST_FAIL(side_file_check_all(files, 2, &fixture_error), CKPTD_ERR_LIMIT, "with 'b'");
    MUST_FAIL(side_file_check_all(NULL, 1, &fixture_error), CKPTD_ERR_INVALID, "are NULL");
}
