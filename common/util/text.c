#include "common/util/text.h"

#include <assert.h>
#include <errno.h>
#include <iconv.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <wchar.h>

#include "common/util/size.h"

enum { MAX_CHARACTER_BYTES = 4, LAST_ASCII = 0x7f, LAST_CODE_POINT = 0x10ffff };

/* A converter serves one thread, which opens it for its first character past ASCII. */
static pthread_key_t converter_key;
static bool has_converter_key;

static void close_converter(void *converter)
{
    iconv_close(converter);
}

static void make_converter_key(void)
{
    has_converter_key = pthread_key_create(&converter_key, close_converter) == 0;
}

/* NULL if memory has run out. This conversion is built into glibc, so it needs neither a locale nor
 * a gconv module, which a small container may lack. */
static iconv_t thread_converter(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_converter_key);
    if (!has_converter_key) {
        return NULL;
    }
    iconv_t converter = pthread_getspecific(converter_key);
    if (converter != NULL) {
        return converter;
    }
    converter = iconv_open("WCHAR_T", "UTF-8");
    if ((intptr_t)converter == -1) {
        return NULL;
    }
    if (pthread_setspecific(converter_key, converter) != 0) {
        iconv_close(converter);
        return NULL;
    }
    return converter;
}

/* iconv refuses surrogates and overlong forms, but not values past the end of Unicode. */
static size_t decode(const char *text, size_t available, uint32_t *code_point)
{
    const int saved_errno = errno;
    iconv_t converter = thread_converter();
    if (converter == NULL) {
        errno = ENOMEM;
        return 0;
    }
    wchar_t value = 0;
    char *in = (char *)text;
    char *out = (char *)&value;
    size_t in_bytes = size_min(available, MAX_CHARACTER_BYTES);
    size_t out_bytes = sizeof value;
    iconv(converter, &in, &in_bytes, &out, &out_bytes); /* it stops after one character, or none */
    errno = saved_errno;
    *code_point = (uint32_t)value;
    return out_bytes == 0 && *code_point <= LAST_CODE_POINT ? (size_t)(in - text) : 0;
}

size_t text_decode(const char *text, uint32_t *code_point)
{
    assert(*text != '\0');
    *code_point = (unsigned char)*text;
    if (*code_point <= LAST_ASCII) {
        return 1;
    }
    return decode(text, strnlen(text, MAX_CHARACTER_BYTES), code_point);
}

bool text_is_control(uint32_t code_point)
{
    return code_point < 0x20 || (code_point >= 0x7f && code_point <= 0x9f) ||
           (code_point >= 0x2028 && code_point <= 0x202e) ||
           (code_point >= 0x2066 && code_point <= 0x2069);
}

/* How many of the first `length` bytes are whole, valid characters. */
static size_t valid_prefix(const char *text, size_t length)
{
    size_t at = 0;
    while (at < length) {
        if ((unsigned char)text[at] <= LAST_ASCII) {
            at++;
            continue;
        }
        uint32_t code_point = 0;
        const size_t used = decode(text + at, length - at, &code_point);
        if (used == 0) {
            break;
        }
        at += used;
    }
    return at;
}

bool text_is_utf8(const char *text, size_t length)
{
    return valid_prefix(text, length) == length;
}

void text_repair_utf8(char *text)
{
    const size_t length = strlen(text);
    size_t at = valid_prefix(text, length);
    while (at < length) {
        text[at++] = '?';
        at += valid_prefix(text + at, length - at);
    }
}

short_text text_size(uint64_t size_bytes)
{
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    short_text out;
    if (size_bytes < KIB) {
        (void)snprintf(out.text, sizeof out.text, "%u B", (unsigned)size_bytes);
        return out;
    }
    size_t unit = 0;
    double value = (double)size_bytes / 1024;
    for (; value >= 1023.95; unit++) {
        value /= 1024;
    }
    const unsigned tenths = (unsigned)(value * 10 + 0.5);
    (void)snprintf(out.text, sizeof out.text, "%u.%u %s", tenths / 10, tenths % 10, units[unit]);
    return out;
}

short_text text_duration(uint64_t duration_ms)
{
    const uint64_t seconds = duration_ms / 1000;
    short_text out;
    if (seconds == 0) {
        (void)snprintf(out.text, sizeof out.text, "%" PRIu64 " ms", duration_ms);
    } else if (seconds < 60) {
        (void)snprintf(out.text, sizeof out.text, "%" PRIu64 ".%" PRIu64 " s", seconds,
                       duration_ms % 1000 / 100);
    } else if (seconds < 3600) {
        (void)snprintf(out.text, sizeof out.text, "%" PRIu64 "m %02" PRIu64 "s", seconds / 60,
                       seconds % 60);
    } else if (seconds < 86400) {
        (void)snprintf(out.text, sizeof out.text, "%" PRIu64 "h %02" PRIu64 "m", seconds / 3600,
                       seconds / 60 % 60);
    } else {
        (void)snprintf(out.text, sizeof out.text, "%" PRIu64 "d %02" PRIu64 "h", seconds / 86400,
                       seconds / 3600 % 24);
    }
    return out;
}

static locale_t c_locale;

static void make_c_locale(void)
{
    c_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
}

/* Switches this thread to the C locale, and returns the one to put back. */
static locale_t enter_c_locale(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_c_locale);
    return uselocale(c_locale);
}

short_text text_double(double value)
{
    short_text out = {"nan"};
    if (isnan(value)) {
        return out;
    }
    const locale_t before = enter_c_locale();
    for (int digits = 15; digits <= 17; digits++) {
        (void)snprintf(out.text, sizeof out.text, "%.*g", digits, value);
        if (strtod(out.text, NULL) == value) {
            break;
        }
    }
    uselocale(before);
    return out;
}

/* Reads a number and returns what follows it, or NULL. */
static const char *parse_number(const char *text, double *value)
{
    char *end = NULL;
    const locale_t before = enter_c_locale();
    *value = strtod(text, &end);
    uselocale(before);
    return end == text ? NULL : end;
}

bool text_parse_double(const char *text, double *value)
{
    const char *end = parse_number(text, value);
    return end != NULL && *end == '\0';
}

const char *text_parse_count(const char *text, uint64_t *value)
{
    const char *at = text;
    for (*value = 0; *at >= '0' && *at <= '9'; at++) {
        *value = *value * 10 + (uint64_t)(*at - '0');
        if (*value >= COUNT_LIMIT) {
            return NULL;
        }
    }
    return at == text ? NULL : at;
}

const char *text_skip_blanks(const char *text)
{
    /* The last two are the no-break spaces that come with text copied from a page. */
    static const char *const blanks[] = {" ", "\t", "\r", "\n", "\xc2\xa0", "\xe2\x80\xaf"};
    const char *before = NULL;
    while (text != before) {
        before = text;
        for (size_t i = 0; i < COUNT_OF(blanks); i++) {
            if (strncmp(text, blanks[i], strlen(blanks[i])) == 0) {
                text += strlen(blanks[i]);
            }
        }
    }
    return text;
}

char *text_trim(char *text)
{
    char *start = text + (text_skip_blanks(text) - text);
    char *end = start;
    while (*text_skip_blanks(end) != '\0') {
        end++;
    }
    *end = '\0';
    return start;
}

const char *text_copy_trimmed(const char *text, char *copy, size_t room)
{
    if (text == NULL || *text_skip_blanks(text) == '\0') {
        return NULL;
    }
    (void)snprintf(copy, room, "%s", text_skip_blanks(text));
    return text_trim(copy);
}

bool text_parse_switch(const char *text, bool *is_on)
{
    static const char *const words[] = {"off", "on", "false", "true", "no", "yes", "0", "1"};
    text = text_skip_blanks(text);
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        const size_t length = strlen(words[i]);
        if (strncasecmp(text, words[i], length) == 0 && *text_skip_blanks(text + length) == '\0') {
            *is_on = i % 2 == 1;
            return true;
        }
    }
    return false;
}

typedef struct unit {
    const char *spellings; /* each between spaces */
    double factor;
} unit;

/* A number and its unit. */
typedef struct term {
    double number;
    bool has_point;
    char word[16]; /* as it was typed, between spaces */
    double factor;
} term;

/* Returns what follows the term and its blanks, or NULL. */
static const char *parse_term(const char *text, const unit *units, size_t count, term *found)
{
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ%";
    text = text_skip_blanks(text);
    const size_t digits = strspn(text, "0123456789.");
    if (parse_number(text, &found->number) != text + digits) {
        return NULL;
    }
    found->has_point = memchr(text, '.', digits) != NULL;
    const char *word = text_skip_blanks(text + digits);
    const size_t length = strspn(word, letters);
    if (length + 3 > sizeof found->word) {
        return NULL;
    }
    (void)snprintf(found->word, sizeof found->word, " %.*s ", (int)length, word);
    const locale_t before = enter_c_locale(); /* in Turkish, I is not the capital of i */
    size_t at = 0;
    while (at < count && strcasestr(units[at].spellings, found->word) == NULL) {
        at++;
    }
    uselocale(before);
    if (at == count) {
        return NULL;
    }
    found->factor = units[at].factor;
    return text_skip_blanks(word + length);
}

/* To a setting 0 often means "never" or "none", so a tiny amount must not round to it. */
static bool round_amount(double amount, double limit, uint64_t *result)
{
    *result = 0;
    if (!(amount + 0.5 < limit) || (amount > 0 && amount < 1)) {
        return false;
    }
    *result = (uint64_t)llround(amount);
    return true;
}

bool text_parse_size(const char *text, uint64_t whole, uint64_t *size_bytes)
{
    const unit units[] = {
        {"  b byte bytes ", 1},
        {" k kb ki kib kilobyte kilobytes ", 0x1p10},
        {" m mb mi mib megabyte megabytes ", 0x1p20},
        {" g gb gi gib gigabyte gigabytes ", 0x1p30},
        {" t tb ti tib terabyte terabytes ", 0x1p40},
        {" % ", (double)whole / 100},
    };
    term size;
    const char *rest = parse_term(text, units, COUNT_OF(units), &size);
    if (rest == NULL || *rest != '\0') {
        return false;
    }
    const bool is_percentage = strcmp(size.word, " % ") == 0;
    if (is_percentage && (whole == 0 || size.number > 100)) {
        return false;
    }
    /* Of bytes, "0.5" may be meant as a half, and "1.000" as a thousand. */
    if (!is_percentage && size.factor <= 1 && size.has_point) {
        return false;
    }
    return round_amount(size.number * size.factor, (double)COUNT_LIMIT, size_bytes);
}

bool text_parse_duration(const char *text, uint64_t *duration_ms)
{
    static const unit units[] = {
        {" ms msec millisecond milliseconds ", 1},
        {"  s sec secs second seconds ", 1e3},
        {" m min mins minute minutes ", 60e3},
        {" h hr hrs hour hours ", 3600e3},
        {" d day days ", 86400e3},
        {" w week weeks ", 7 * 86400e3},
    };
    static const double ten_years_ms = 3653 * 86400e3;
    double total_ms = 0;
    double last_factor = INFINITY;
    do {
        term part;
        text = parse_term(text, units, COUNT_OF(units), &part);
        /* To systemd "M" is a month, and in "1h30" the 30 may be minutes or seconds. */
        if (text == NULL || part.factor >= last_factor || strcmp(part.word, " M ") == 0 ||
            (strcmp(part.word, "  ") == 0 && (isfinite(last_factor) || *text != '\0'))) {
            return false;
        }
        total_ms += part.number * part.factor;
        last_factor = part.factor;
    } while (*text != '\0');
    return round_amount(total_ms, ten_years_ms, duration_ms);
}
