#include "client/cli/node/prometheus_merge.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/ui/output.h"
#include "common/util/size.h"
#include "common/util/text.h"

#define PREFIX "ckptd_"
#define LETTERS "abcdefghijklmnopqrstuvwxyz"
#define NAME_LETTERS LETTERS "0123456789_"

enum { MAX_FAMILIES = 512, MAX_LABELS = 16 };

typedef enum line_kind { LINE_HELP, LINE_TYPE, LINE_SAMPLE } line_kind;

typedef struct line {
    line_kind kind;
    char name[128];
    const char *rest; /* the help, the type or the value */
} line;

/* Returns the end of text whose only escapes are \\, \n and the `quote` that would end it. */
static const char *skip_escaped(const char *at, char quote)
{
    for (; *at != '\0' && *at != quote; at++) {
        if (*at == '\\' && (*++at == '\0' || (*at != '\\' && *at != 'n' && *at != quote))) {
            return NULL;
        }
    }
    return *at == quote ? at : NULL;
}

/* `at` is on the brace. Returns what follows the labels, or NULL. */
static const char *skip_labels(const char *at, bool *has_bound)
{
    const char *names[MAX_LABELS];
    for (size_t count = 0; count < MAX_LABELS; count++) {
        const char *name = names[count] = at + 1;
        const size_t length = strspn(name, NAME_LETTERS);
        if (strspn(name, LETTERS) == 0 || strncmp(name + length, "=\"", 2) != 0) {
            return NULL;
        }
        for (size_t i = 0; i < count; i++) {
            if (strncmp(names[i], name, length + 1) == 0) {
                return NULL;
            }
        }
        at = skip_escaped(name + length + 2, '"');
        if (at != NULL && strncmp(name, "le=", 3) == 0) {
            char *end = NULL;
            const double bound = strtod(name + 4, &end);
            *has_bound = end == at && end != name + 4 && bound >= 0;
        }
        if (at == NULL || *++at != ',') {
            return at != NULL && *at == '}' ? at + 1 : NULL;
        }
    }
    return NULL;
}

static bool is_number(const char *text)
{
    double value = 0;
    return text[strspn(text, "0123456789.e+-")] == '\0' && text_parse_double(text, &value);
}

static bool ends_with(const char *text, const char *end)
{
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static bool parse(const char *at, line *parsed)
{
    parsed->kind = strncmp(at, "# HELP ", 7) == 0   ? LINE_HELP
                   : strncmp(at, "# TYPE ", 7) == 0 ? LINE_TYPE
                                                    : LINE_SAMPLE;
    at += parsed->kind == LINE_SAMPLE ? 0 : 7;
    const size_t length = strspn(at, NAME_LETTERS);
    if (strncmp(at, PREFIX, sizeof PREFIX - 1) != 0 || length >= sizeof parsed->name) {
        return false;
    }
    snprintf(parsed->name, sizeof parsed->name, "%.*s", (int)length, at);
    at += length;
    bool has_bound = false;
    at = parsed->kind == LINE_SAMPLE && *at == '{' ? skip_labels(at, &has_bound) : at;
    if (at == NULL || *at != ' ') {
        return false;
    }
    const char *rest = parsed->rest = at + 1;
    if (parsed->kind == LINE_SAMPLE) {
        return is_number(rest) && has_bound == ends_with(parsed->name, "_bucket");
    }
    /* Such a family would be mistaken for a part of a histogram. */
    if (ends_with(parsed->name, "_bucket") || ends_with(parsed->name, "_sum") ||
        ends_with(parsed->name, "_count")) {
        return false;
    }
    return parsed->kind == LINE_HELP ? skip_escaped(rest, '\0') != NULL
                                     : strcmp(rest, "gauge") == 0 || strcmp(rest, "counter") == 0 ||
                                           strcmp(rest, "histogram") == 0;
}

/* Appends a character as output_escape spells it, with the backslashes of that doubled. */
static const char *append_character(buffer *out, const char *text)
{
    if (*text >= ' ' && *text <= '~') {
        buffer_append(out, text, 1);
        return text + 1;
    }
    uint32_t point = 0;
    char character[5] = "";
    const size_t length = size_max(output_read_character(text, &point), 1);
    memcpy(character, text, length);
    char *escaped = output_escape(character);
    for (const char *at = escaped; *at != '\0'; at++) {
        buffer_printf(out, *at == '\\' ? "\\%c" : "%c", *at);
    }
    free(escaped);
    return text + length;
}

void prometheus_merge_quote(buffer *out, const char *value)
{
    while (*value != '\0') {
        buffer_append_text(out, *value == '"' || *value == '\\' ? "\\" : "");
        value = append_character(out, value);
    }
}

static family *find_family(exposition *self, const char *name)
{
    for (size_t i = 0; i < self->families.count; i++) {
        if (strcmp(self->families.items[i].name, name) == 0) {
            return &self->families.items[i];
        }
    }
    const family fresh = {.name = output_allocated(strdup(name))};
    if (!array_push(&self->families, fresh)) {
        output_allocated(NULL);
    }
    return &self->families.items[self->families.count - 1];
}

static int compare_texts(const void *left, const void *right)
{
    return strcmp(left, right);
}

static void keep(exposition *self, family *group, const char *text, const line *parsed)
{
    if (parsed->kind != LINE_SAMPLE) {
        char **place = parsed->kind == LINE_HELP ? &group->help : &group->type;
        *place = *place != NULL ? *place : output_allocated(strdup(text));
        return;
    }
    char *series = output_allocated(strndup(text, (size_t)(parsed->rest - text)));
    char **found = output_allocated(tsearch(series, &self->series, compare_texts));
    if (*found == series) {
        buffer_printf(&group->samples, "%s\n", text);
    } else {
        free(series);
    }
}

static bool belongs(const char *sample, const char *name)
{
    const size_t length = strlen(name);
    if (length == 0 || strncmp(sample, name, length) != 0) {
        return false;
    }
    const char *end = sample + length;
    return *end == '\0' || strcmp(end, "_bucket") == 0 || strcmp(end, "_sum") == 0 ||
           strcmp(end, "_count") == 0;
}

/* `lines` has a NUL after each. Returns the first that is wrong, or NULL. */
static const char *take_lines(exposition *self, const buffer *lines, bool for_real)
{
    line heading = {0};
    size_t headings = 0;
    for (size_t at = 0; at < lines->size; at += strlen(lines->data + at) + 1) {
        const char *text = lines->data + at;
        line parsed;
        if (*text == '\0') {
            continue;
        }
        if (!parse(text, &parsed) ||
            (parsed.kind == LINE_SAMPLE ? !belongs(parsed.name, heading.name)
                                        : ++headings > 2 * (size_t)MAX_FAMILIES)) {
            return text;
        }
        heading = parsed.kind == LINE_SAMPLE ? heading : parsed;
        if (for_real) {
            keep(self, find_family(self, heading.name), text, &parsed);
        }
    }
    return NULL;
}

ckptd_code prometheus_merge_add(exposition *self, const char *text, ckptd_error *error)
{
    buffer lines = {0};
    while (*text != '\0') {
        if (*text == '\n') {
            buffer_append(&lines, "", 1);
            text++;
        } else {
            text = append_character(&lines, text);
        }
    }
    ckptd_code code = lines.failed ? error_no_memory(error) : CKPTD_OK;
    const char *wrong = code == CKPTD_OK ? take_lines(self, &lines, false) : NULL;
    if (wrong != NULL) {
        code = error_set(error, CKPTD_ERR_PROTOCOL, "this is no line of ckptd's metrics: %.100s",
                         wrong);
    } else if (code == CKPTD_OK) {
        take_lines(self, &lines, true);
    }
    buffer_free(&lines);
    return code;
}

void prometheus_merge_print(exposition *self)
{
    for (size_t i = 0; i < self->families.count; i++) {
        family *group = &self->families.items[i];
        if (group->help != NULL) {
            puts(group->help);
        }
        if (group->type != NULL) {
            puts(group->type);
        }
        if (group->samples.size > 0 || group->samples.failed) {
            fputs(output_allocated(group->samples.failed ? NULL : group->samples.data), stdout);
        }
        free(group->name);
        free(group->help);
        free(group->type);
        buffer_free(&group->samples);
    }
    free(self->families.items);
    tdestroy(self->series, free);
    *self = (exposition){0};
}
