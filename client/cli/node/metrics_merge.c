/* Lines are never taken apart. Each is matched against the forms that a daemon writes, and is then
 * filed, as it is, under the family of the heading above it. */
#include "client/cli/node/metrics_merge.h"

#include <assert.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/ui/alloc.h"
#include "client/cli/ui/escape.h"

#define NAME "ckptd_[a-z0-9_]*"
#define LABEL "[a-z][a-z0-9_]*=\"([^\"\\]|\\\\[\\n\"])*\""
#define NUMBER "-?[0-9]{1,20}(\\.[0-9]+)?(e[+-]?[0-9]{1,2})?"

#define HEADING_LINE \
    "^# (HELP " NAME " ([^\\]|\\\\[\\n])*|TYPE " NAME " (gauge|counter|histogram))$"
#define SAMPLE_LINE "^" NAME "(\\{" LABEL "(," LABEL ")*\\})? " NUMBER "$"
#define BUCKET_END "[{,]le=\"(" NUMBER "|\\+Inf)\"\\} " NUMBER "$"

#define UP_HELP "# HELP ckptd_up Whether the daemon on a socket gave its metrics."
#define UP_TYPE "# TYPE ckptd_up gauge"

enum { MAX_HEADINGS = 1024, MAX_LABELS = 16, MAX_LINE_BYTES = 65536 };

static void compile(regex_t *compiled, const char *pattern)
{
    const int result = regcomp(compiled, pattern, REG_EXTENDED | REG_NOSUB);
    if (result == REG_ESPACE) {
        alloc_fail();
    }
    assert(result == 0);
}

static bool matches(const regex_t *pattern, const char *line)
{
    return regexec(pattern, line, 0, NULL, 0) == 0;
}

void metrics_merge_init(metrics_merge *self)
{
    *self = (metrics_merge){0};
    compile(&self->heading, HEADING_LINE);
    compile(&self->sample, SAMPLE_LINE);
    compile(&self->bucket, BUCKET_END);
}

/* The name in a line that has matched, to free(). */
static char *name_in(const char *line)
{
    const char *name = line[0] == '#' ? line + strlen("# HELP ") : line;
    return alloc_check(strndup(name, strcspn(name, "{ ")));
}

/* The end of `name` if that marks a part of a histogram, else "". */
static const char *histogram_suffix(const char *name)
{
    const char *end = strrchr(name, '_');
    const bool is_part =
        strcmp(end, "_bucket") == 0 || strcmp(end, "_sum") == 0 || strcmp(end, "_count") == 0;
    return is_part ? end : "";
}

/* The one rule that no regular expression can state. `line` has matched SAMPLE_LINE. */
static bool has_distinct_labels(const char *line)
{
    const char *labels[MAX_LABELS];
    const char *at = strchr(line, '{');
    for (size_t count = 0; at != NULL && *at != '}'; count++, at++) {
        if (count == MAX_LABELS) {
            return false;
        }
        labels[count] = ++at;
        const size_t length = strcspn(at, "\"") + 1;
        for (size_t i = 0; i < count; i++) {
            if (strncmp(labels[i], at, length) == 0) {
                return false;
            }
        }
        for (at += length; *at != '"'; at++) {
            at += *at == '\\';
        }
    }
    return true;
}

static bool is_heading(const metrics_merge *self, const char *line)
{
    if (!matches(&self->heading, line)) {
        return false;
    }
    char *name = name_in(line);
    const bool is_family = *histogram_suffix(name) == '\0';
    free(name);
    return is_family;
}

static bool is_sample_of(const metrics_merge *self, const char *line, const char *family)
{
    if (family == NULL || !matches(&self->sample, line)) {
        return false;
    }
    char *name = name_in(line);
    const char *suffix = histogram_suffix(name);
    const bool is_bucket = strcmp(suffix, "_bucket") == 0;
    name[strlen(name) - strlen(suffix)] = '\0';
    const bool belongs = strcmp(name, family) == 0;
    free(name);
    return belongs && is_bucket == matches(&self->bucket, line) && has_distinct_labels(line);
}

/* `lines` has a NUL after each. Returns the first that is wrong, or NULL. */
static const char *find_bad_line(const metrics_merge *self, const buffer *lines)
{
    char *family = NULL;
    size_t headings = 0;
    const char *bad = NULL;
    for (size_t at = 0; at < lines->size && bad == NULL; at += strlen(lines->data + at) + 1) {
        const char *line = lines->data + at;
        const bool fits = strlen(line) <= MAX_LINE_BYTES;
        if (fits && is_heading(self, line) && ++headings <= MAX_HEADINGS) {
            free(family);
            family = name_in(line);
        } else if (!fits || !is_sample_of(self, line, family)) {
            bad = line;
        }
    }
    free(family);
    return bad;
}

/* Returns its family, which stays in place until the next heading is added. */
static metric_family *add_heading(metrics_merge *self, const char *line)
{
    char *name = name_in(line);
    size_t at = 0;
    while (at < self->families.count && strcmp(self->families.items[at].name, name) != 0) {
        at++;
    }
    if (at == self->families.count) {
        alloc_push(&self->families, (metric_family){.name = name});
    } else {
        free(name);
    }
    metric_family *family = &self->families.items[at];
    char **kept = strncmp(line, "# HELP", strlen("# HELP")) == 0 ? &family->help : &family->type;
    if (*kept == NULL) {
        *kept = alloc_check(strdup(line));
    }
    return family;
}

static int compare_texts(const void *left, const void *right)
{
    return strcmp(left, right);
}

static void add_sample(metrics_merge *self, metric_family *family, const char *line)
{
    assert(family != NULL);
    char *series = alloc_check(strndup(line, (size_t)(strrchr(line, ' ') - line)));
    char **found = alloc_check(tsearch(series, &self->series, compare_texts));
    if (*found != series) {
        free(series);
        return;
    }
    buffer_printf(&family->samples, "%s\n", line);
    alloc_text(&family->samples);
}

/* Escapes the lines that are not empty, and puts a NUL after each. */
static buffer split_lines(const char *text)
{
    buffer lines = {0};
    char *copy = alloc_check(strdup(text));
    char *rest = NULL;
    for (char *line = strtok_r(copy, "\n", &rest); line != NULL;
         line = strtok_r(NULL, "\n", &rest)) {
        char *escaped = escape_metric(line);
        buffer_append(&lines, escaped, strlen(escaped) + 1);
        free(escaped);
    }
    free(copy);
    alloc_text(&lines);
    return lines;
}

ckptd_code metrics_merge_add(metrics_merge *self, const char *text, ckptd_error *error)
{
    buffer lines = split_lines(text);
    const char *bad = find_bad_line(self, &lines);
    if (bad != NULL) {
        error_format(error, CKPTD_ERR_PROTOCOL, "this is no line of ckptd's metrics: %.100s", bad);
        buffer_free(&lines);
        return error_code(error);
    }
    metric_family *family = NULL;
    for (size_t at = 0; at < lines.size; at += strlen(lines.data + at) + 1) {
        const char *line = lines.data + at;
        if (line[0] == '#') {
            family = add_heading(self, line);
        } else {
            add_sample(self, family, line);
        }
    }
    buffer_free(&lines);
    return CKPTD_OK;
}

void metrics_merge_add_up(metrics_merge *self, const socket_health *sockets, size_t count)
{
    add_heading(self, UP_HELP);
    metric_family *family = add_heading(self, UP_TYPE);
    for (size_t i = 0; i < count; i++) {
        char *escaped = escape_text(sockets[i].path);
        buffer line = {0};
        buffer_append_text(&line, "ckptd_up{socket=\"");
        for (const char *at = escaped; *at != '\0'; at++) {
            buffer_printf(&line, *at == '"' || *at == '\\' ? "\\%c" : "%c", *at);
        }
        buffer_printf(&line, "\"} %d", sockets[i].is_up);
        add_sample(self, family, alloc_text(&line));
        buffer_free(&line);
        free(escaped);
    }
}

void metrics_merge_print(const metrics_merge *self, FILE *stream)
{
    for (size_t i = 0; i < self->families.count; i++) {
        const metric_family *family = &self->families.items[i];
        if (family->help != NULL) {
            fprintf(stream, "%s\n", family->help);
        }
        if (family->type != NULL) {
            fprintf(stream, "%s\n", family->type);
        }
        if (family->samples.size > 0) {
            fputs(family->samples.data, stream);
        }
    }
}

void metrics_merge_free(metrics_merge *self)
{
    for (size_t i = 0; i < self->families.count; i++) {
        metric_family *family = &self->families.items[i];
        free(family->name);
        free(family->help);
        free(family->type);
        buffer_free(&family->samples);
    }
    free(self->families.items);
    tdestroy(self->series, free);
    regfree(&self->heading);
    regfree(&self->sample);
    regfree(&self->bucket);
}
