#include "client/cli/ui/output.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>

#include "client/cli/ui/alloc.h"
#include "client/cli/ui/escape.h"
#include "client/cli/ui/progress.h"
#include "common/util/text.h"

void output_diagnostic(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    char *message = alloc_vformat(format, values);
    va_end(values);
    progress_hide();
    fflush(stdout);
    fputs("ckptctl: ", stderr);
    escape_print(stderr, message);
    fputc('\n', stderr);
    free(message);
}

void output_warning(void *user, const char *message)
{
    (void)user;
    output_diagnostic("%s", message);
}

exit_status output_failure(bool as_json, const ckptd_error *error)
{
    output_diagnostic("%s", error->message);
    if (as_json) {
        output_json(output_outcome(error));
    }
    return EXIT_FAILED;
}

cJSON *output_outcome(const ckptd_error *failure)
{
    const bool failed = failure != NULL && failure->code != CKPTD_OK;
    cJSON *reply = cJSON_CreateObject();
    cJSON_AddBoolToObject(reply, "ok", !failed);
    if (failed) {
        output_add_error(reply, failure->code, failure->message);
    }
    return reply;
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
    char *line = alloc_check(cJSON_PrintUnformatted(object));
    char *escaped = escape_json(line);
    puts(escaped);
    free(escaped);
    free(line);
    cJSON_Delete(object);
}

const char *output_plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}
