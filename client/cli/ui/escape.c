#include "client/cli/ui/escape.h"

#include <inttypes.h>
#include <stdlib.h>

#include "client/cli/ui/alloc.h"
#include "common/util/text.h"

enum { LAST_ASCII = 0x7f, LAST_UNICODE = 0x10ffff, REPLACEMENT_CHARACTER = 0xfffd };

/* Once a character's first byte is spelled out, the others are broken UTF-8, and follow it. */
static char *escape_bytes(const char *text, const char *prefix, uint32_t last_kept)
{
    buffer out = {0};
    while (*text != '\0') {
        uint32_t code_point = 0;
        const size_t length = text_decode(text, &code_point);
        if (length == 0 || text_is_control(code_point) || code_point > last_kept) {
            buffer_printf(&out, "%s%02x", prefix, (unsigned char)*text++);
        } else {
            buffer_append(&out, text, length);
            text += length;
        }
    }
    /* A buffer has room to spare, and a table keeps millions of these. */
    return alloc_check(realloc(alloc_text(&out), out.size + 1));
}

char *escape_text(const char *text)
{
    return escape_bytes(text, "\\x", LAST_UNICODE);
}

char *escape_ascii(const char *text)
{
    return escape_bytes(text, "\\x", LAST_ASCII);
}

char *escape_metric(const char *text)
{
    return escape_bytes(text, "\\\\x", LAST_UNICODE);
}

char *escape_json(const char *json)
{
    buffer out = {0};
    while (*json != '\0') {
        uint32_t code_point = 0;
        size_t length = text_decode(json, &code_point);
        if (length == 0) {
            buffer_printf(&out, "\\u%04x", REPLACEMENT_CHARACTER);
            length = 1;
        } else if (text_is_control(code_point)) {
            buffer_printf(&out, "\\u%04" PRIx32, code_point);
        } else {
            buffer_append(&out, json, length);
        }
        json += length;
    }
    return alloc_text(&out);
}

void escape_print(FILE *stream, const char *text)
{
    char *escaped = escape_text(text);
    fputs(escaped, stream);
    free(escaped);
}
