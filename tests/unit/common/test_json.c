#include "common/util/json.h"
#include "common/util/size.h"
#include "tests/support/c/job.h"

static ckptd_code parse(const char *text, size_t length)
{
    cJSON *object = NULL;
    const ckptd_code code = json_parse(text, length, CKPTD_ERR_PROTOCOL, &object, &fixture_error);
    cr_assert_eq(object != NULL, code == CKPTD_OK);
    cJSON_Delete(object);
    return code;
}

Test(json, refuses_what_cjson_would_let_through)
{
    static const char *const cases[][2] = {
        {"", "brace"},
        {"[]", "brace"},
        {"{\"a\":1,", "brace"},
        {"{\"a\":}", "syntax"},
        {"1 {}", "another kind"},
        {"{} {}", "more text"},
        {"{\"a\":1,\"a\":2}", "same key twice"},
        {"{\"x\":[{\"a\":1,\"\\u0061\":2}]}", "same key twice"},
        {"{\"a\":\"\xc0\xaf\"}", "UTF-8"},
        {"{\"a\":\"x\\u0000y\"}", "NUL"},
        {"{\"a\":\"\\u00zz\"}", "escape"},
        {"{\"a\":\"\n\"}", "control character"},
        {"{\"a\":[[[[[[[[[[[[[[[[]]]]]]]]]]]]]]]]}", "too deeply"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        MUST_FAIL(parse(cases[i][0], strlen(cases[i][0])), CKPTD_ERR_PROTOCOL, cases[i][1]);
    }
    MUST_FAIL(parse("{\0}", 3), CKPTD_ERR_PROTOCOL, "control character");
}

Test(json, accepts_what_only_looks_wrong)
{
    static const char *const cases[] = {" {}\r\n", "{\"a\":1,\"A\":2}", "{\"a\":\"\\\\u0000\"}",
                                        "{\"a\":\"\\\"[[[[[[[[[[[[[[[[[[[[\"}",
                                        "{\"a\":[[[[[[[[[[[[[[[]]]]]]]]]]]]]]]}"};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        MUST(parse(cases[i], strlen(cases[i])));
    }
}

Test(json, counts_are_exact_and_the_first_wrong_field_is_named)
{
    cJSON *object = cJSON_Parse("{\"most\":999999999999999,\"over\":1e15,\"minus\":-1,"
                                "\"half\":0.5,\"text\":\"1\",\"infinite\":1e999}");
    static const char *const wrong[] = {"over", "minus", "half", "text", "infinite", "MOST"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        json_in in = {CKPTD_ERR_DAMAGED, &fixture_error, CKPTD_OK};
        cr_assert_eq(json_count(&in, object, "most"), 999999999999999);
        cr_assert_eq(json_count_or(&in, object, "absent", 7), 7);
        MUST(in.code);
        json_count(&in, object, wrong[i]);
        json_text(&in, object, "later");
        MUST_FAIL(in.code, CKPTD_ERR_DAMAGED, wrong[i]);
    }
    cJSON_Delete(object);
}

Test(json, writes_one_line_of_whole_numbers_and_valid_text)
{
    json_out out = json_begin();
    json_add_count(&out, out.root, "n", 999999999999999);
    json_add_text(&out, out.root, "t", "a\xff\n");
    buffer text = {0};
    json_end(&out, &text);
    cr_assert_str_eq(text.data, "{\"n\":999999999999999,\"t\":\"a?\\n\"}\n");
    buffer_free(&text);
}
