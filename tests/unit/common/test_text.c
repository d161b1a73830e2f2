/* Numbers and names as people and files spell them. */
#include <criterion/criterion.h>
#include <errno.h>
#include <string.h>

#include "common/format/names.h"
#include "common/util/size.h"
#include "common/util/text.h"

typedef struct spelling {
    const char *text;
    uint64_t value;
} spelling;

Test(text, utf8)
{
    static const char *const good[] = {"", "\xc2\x80", "\xed\x9f\xbf", "\xf4\x8f\xbf\xbf"};
    static const char *const bad[] = {
        "\x80",     "\xc1\xbf", "\xe0\x9f\xbf", "\xed\xa0\x80", "\xf4\x90\x80\x80",
        "\xe2\x82", "\xc2!",    "\xff"};
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        cr_assert(text_is_utf8(good[i], strlen(good[i])), "case %zu", i);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        cr_assert_not(text_is_utf8(bad[i], strlen(bad[i])), "case %zu", i);
    }
    char cut[] = "é\xe2\x82";
    text_repair_utf8(cut);
    cr_assert_str_eq(cut, "é??");
}

Test(text, decoding)
{
    static const struct {
        const char *text;
        size_t length;
        uint32_t code_point;
    } cases[] = {{"ab", 1, 'a'},
                 {"\xc3\xa9!", 2, 0xe9},
                 {"\xe2\x82\xac", 3, 0x20ac},
                 {"\xf4\x8f\xbf\xbf\xbf", 4, 0x10ffff}};
    uint32_t code_point = 0;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cr_assert_eq(text_decode(cases[i].text, &code_point), cases[i].length, "case %zu", i);
        cr_assert_eq(code_point, cases[i].code_point, "case %zu", i);
    }
    cr_assert_eq(text_decode("\xf0\x9f\x98", &code_point), 0);
    cr_assert_eq(text_decode("\xf8\x88\x80\x80\x80", &code_point), 0);
    cr_assert_not(text_is_utf8("\xc3\xa9", 1), "it looked past the length");
}

Test(text, checking_leaves_errno_alone)
{
    char text[] = "é\xff\xc3";
    errno = ENOENT;
    text_repair_utf8(text);
    cr_assert_eq(errno, ENOENT);
    cr_assert_str_eq(text, "é??");
}

Test(text, controls)
{
    static const uint32_t controls[] = {0, 0x1f, 0x7f, 0x9f, 0x2028, 0x202e, 0x2066, 0x2069};
    static const uint32_t others[] = {' ', '~', 0xa0, 0x2027, 0x202f, 0x2065, 0x206a, 0x10ffff};
    for (size_t i = 0; i < COUNT_OF(controls); i++) {
        cr_assert(text_is_control(controls[i]), "case %zu", i);
        cr_assert_not(text_is_control(others[i]), "case %zu", i);
    }
}

Test(text, sizes)
{
    static const spelling good[] = {
        {"4096", 4096},        {"8G", 8 * GIB},  {" 8 GiB\n", 8 * GIB},
        {"1.5mb", 1536 * KIB}, {"50%", 500},     {"0", 0},
        {"8gb\r", 8 * GIB},    {"8Gi", 8 * GIB}, {"8\xc2\xa0GB", 8 * GIB},
        {".5T", 512 * GIB},    {"100 %", 1000}};
    static const char *const bad[] = {"",        "G",       "-1",    "+1",    "1e3",   "0x10",
                                      "inf",     "nan",     "8 X",   "1,5G",  "8 G B", "1.2.3",
                                      "999999T", "101%",    "0.5",   "1.000", "1,000", "8 000",
                                      "8G 4M",   "0.0001K", "8Gbit", "."};
    uint64_t value = 0;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        cr_assert(text_parse_size(good[i].text, 1000, &value) && value == good[i].value, "%s",
                  good[i].text);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        cr_assert_not(text_parse_size(bad[i], 1000, &value), "%s", bad[i]);
    }
    cr_assert_not(text_parse_size("50%", 0, &value));
    static const spelling shown[] = {
        {"1023 B", 1023}, {"1.5 KiB", 1536}, {"1.0 MiB", MIB - 1}, {"16.0 EiB", UINT64_MAX}};
    for (size_t i = 0; i < COUNT_OF(shown); i++) {
        const short_text text = text_size(shown[i].value);
        cr_assert_str_eq(text.text, shown[i].text);
    }
}

Test(text, durations)
{
    static const spelling good[] = {{"90", 90000},
                                    {"250ms", 250},
                                    {"30m", 1800000},
                                    {"1.5 h", 5400000},
                                    {"2d", 172800000},
                                    {"1h30m", 5400000},
                                    {" 1 H 30 Min\r", 5400000},
                                    {"30 min", 1800000},
                                    {"1.001s", 1001},
                                    {"1w", 604800000},
                                    {"0", 0}};
    static const char *const bad[] = {"",      "s",       "-5s", "50%",   "1h30", "30 5ms",
                                      "30m1h", "5m5m",    "30M", "1:30",  "1,5h", "0.1ms",
                                      "4000d", "1 month", "1e3", "1h-5m", "5m x"};
    uint64_t value = 0;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        cr_assert(text_parse_duration(good[i].text, &value) && value == good[i].value, "%s",
                  good[i].text);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        cr_assert_not(text_parse_duration(bad[i], &value), "%s", bad[i]);
    }
    static const spelling shown[] = {{"999 ms", 999},
                                     {"59.9 s", 59900},
                                     {"1m 00s", 60000},
                                     {"3h 20m", 12000000},
                                     {"2d 04h", 187200000}};
    for (size_t i = 0; i < COUNT_OF(shown); i++) {
        const short_text text = text_duration(shown[i].value);
        cr_assert_str_eq(text.text, shown[i].text);
        cr_assert(text_parse_duration(text.text, &value) && value == shown[i].value);
    }
}

Test(text, counts_and_doubles)
{
    uint64_t count = 0;
    const char *rest = text_parse_count("999999999999999x", &count);
    cr_assert(rest != NULL && *rest == 'x' && count == 999999999999999);
    cr_assert_null(text_parse_count("1000000000000000", &count));
    cr_assert_null(text_parse_count("18446744073709551617", &count));
    cr_assert_null(text_parse_count("-1", &count));

    const short_text sum = text_double(0.1 + 0.2);
    const short_text tenth = text_double(0.1);
    cr_assert_str_eq(sum.text, "0.30000000000000004");
    cr_assert_str_eq(tenth.text, "0.1");
    double value = 0;
    cr_assert(text_parse_double(sum.text, &value) && value == 0.1 + 0.2);
    cr_assert_not(text_parse_double("", &value) || text_parse_double("1x", &value));
}

Test(names, a_checkpoint_has_exactly_one_spelling)
{
    uint64_t commit = 0;
    int64_t step = -1;
    cr_assert(name_parse_checkpoint("000042-step-0", &commit, &step) && commit == 42 && step == 0);
    cr_assert(name_parse_checkpoint("1234567-step-9", &commit, &step) && commit == 1234567);
    static const char *const others[] = {
        "42-step-1",      "0000042-step-1", "000000-step-1",     "000042-step-01",
        "000042-step--1", "000042-step-",   "000042-step-1.bak", "000042-step-1000000000000000"};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        cr_assert_not(name_parse_checkpoint(others[i], &commit, &step), "%s", others[i]);
    }
}

Test(names, an_epoch_has_exactly_one_spelling)
{
    uint64_t number = 0;
    cr_assert(name_parse_number("70.fenced", NAME_FENCED_SUFFIX, &number) && number == 70);
    cr_assert_not(name_parse_number("70.fenced", "", &number));
    cr_assert_not(name_parse_number("70", NAME_FENCED_SUFFIX, &number));
    cr_assert_not(name_parse_number("07", "", &number));
    cr_assert_not(name_parse_number("", "", &number));
}
