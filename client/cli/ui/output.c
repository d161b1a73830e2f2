#include "client/cli/ui/output.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/ui/progress.h"
#include "common/util/text.h"

void *output_allocated(void *pointer)
{
    if (pointer == NULL) {
        fputs("ckptctl: out of memory\n", stderr);
        exit(EXIT_FAILED);
    }
    return pointer;
}

static void *allocate(size_t size_bytes)
{
    return output_allocated(malloc(size_bytes));
}

char *output_format(const char *format, va_list values)
{
    char *text = NULL;
    return output_allocated(vasprintf(&text, format, values) < 0 ? NULL : text);
}

void output_init(void)
{
    cJSON_InitHooks(&(cJSON_Hooks){allocate, free});
}

size_t output_read_character(const char *text, uint32_t *point)
{
    const size_t available = strnlen(text, 4);
    for (size_t length = 1; length <= available; length++) {
        if (text_is_utf8(text, length)) {
            *point = (unsigned char)text[0] & (length == 1 ? 0x7fU : 0x7fU >> length);
            for (size_t i = 1; i < length; i++) {
                *point = *point << 6 | ((unsigned char)text[i] & 0x3fU);
            }
            return length;
        }
    }
    return 0;
}

/* The C0 and C1 controls, and the characters that break lines or reorder them. */
static bool is_control(uint32_t point)
{
    return point < 0x20 || (point >= 0x7f && point <= 0x9f) ||
           (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
}

char *output_escape(const char *text)
{
    char *escaped = allocate(4 * strlen(text) + 1);
    char *end = escaped;
    while (*text != '\0') {
        uint32_t point = 0;
        const size_t length = output_read_character(text, &point);
        if (length == 0 || is_control(point)) {
            end += snprintf(end, sizeof "\\xNN", "\\x%02x", (unsigned char)*text++);
        } else {
            end = mempcpy(end, text, length);
            text += length;
        }
    }
    *end = '\0';
    return escaped;
}

void output_text(FILE *stream, const char *text)
{
    char *escaped = output_escape(text);
    fputs(escaped, stream);
    free(escaped);
}

void output_complain(const char *message)
{
    progress_hide();
    fflush(stdout);
    fputs("ckptctl: ", stderr);
    output_text(stderr, message);
    fputc('\n', stderr);
}

void output_complain_of(const char *format, ...)
{
    char message[CKPTD_MESSAGE_BYTES];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    output_complain(message);
}

void output_warning(void *user, const char *message)
{
    (void)user;
    output_complain(message);
}

exit_status output_failure(const arguments *given, const ckptd_error *error)
{
    output_complain(error->message);
    if (given->json) {
        cJSON *reply = cJSON_CreateObject();
        cJSON_AddFalseToObject(reply, "ok");
        output_add_error(reply, error->code, error->message);
        output_json(reply);
    }
    return EXIT_FAILED;
}

void output_add_count(cJSON *parent, const char *name, uint64_t count)
{
    short_text digits;
    snprintf(digits.text, sizeof digits.text, "%" PRIu64, count);
    if (name == NULL) {
        cJSON_AddItemToArray(parent, cJSON_CreateRaw(digits.text));
    } else {
        cJSON_AddRawToObject(parent, name, digits.text);
    }
}

void output_add_double(cJSON *object, const char *name, double value)
{
    const short_text digits = text_double(value);
    if (isfinite(value)) {
        cJSON_AddRawToObject(object, name, digits.text);
    } else {
        cJSON_AddStringToObject(object, name, digits.text);
    }
}

void output_add_type(cJSON *object, const ckptd_entry *entry)
{
    cJSON_AddStringToObject(object, "dtype", ckptd_dtype_name(entry->dtype));
    cJSON *shape = cJSON_AddArrayToObject(object, "shape");
    for (uint32_t i = 0; i < entry->ndim; i++) {
        output_add_count(shape, NULL, entry->shape[i]);
    }
}

void output_add_error(cJSON *object, ckptd_code code, const char *message)
{
    cJSON *error = cJSON_AddObjectToObject(object, "error");
    cJSON_AddStringToObject(error, "code", ckptd_code_name(code));
    cJSON_AddStringToObject(error, "message", message);
}

void output_json(cJSON *object)
{
    char *line = output_allocated(cJSON_PrintUnformatted(object));
    for (const char *text = line; *text != '\0';) {
        uint32_t point = 0;
        const size_t length = output_read_character(text, &point);
        if (length == 0 || is_control(point)) {
            printf("\\u%04" PRIx32, length == 0 ? 0xfffd : point);
        } else {
            fwrite(text, 1, length, stdout);
        }
        text += length == 0 ? 1 : length;
    }
    putchar('\n');
    free(line);
    cJSON_Delete(object);
}

const char *output_plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}
