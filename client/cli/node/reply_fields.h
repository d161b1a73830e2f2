/* Reading a daemon's reply. It may come from another user's process, so any field may be absent or
 * of the wrong type. */
#ifndef CKPTD_CLI_NODE_REPLY_FIELDS_H
#define CKPTD_CLI_NODE_REPLY_FIELDS_H

#include <inttypes.h>
#include <stdio.h>

#include "common/util/json.h"
#include "common/util/size.h"
#include "common/util/text.h"

static inline const cJSON *field(const cJSON *object, const char *name)
{
    return cJSON_GetObjectItemCaseSensitive(object, name);
}

/* The first item of an array, or NULL. */
static inline const cJSON *field_first(const cJSON *object, const char *name)
{
    const cJSON *array = field(object, name);
    return array != NULL && cJSON_IsArray(array) ? array->child : NULL;
}

static inline const char *field_text(const cJSON *object, const char *name)
{
    const char *text = cJSON_GetStringValue(field(object, name));
    return text != NULL ? text : "?";
}

static inline bool field_flag(const cJSON *object, const char *name)
{
    return cJSON_IsTrue(field(object, name));
}

static inline bool field_is_number(const cJSON *object, const char *name)
{
    return cJSON_IsNumber(field(object, name));
}

static inline uint64_t field_count(const cJSON *object, const char *name)
{
    const double value = cJSON_GetNumberValue(field(object, name));
    return value >= 0 && value < (double)COUNT_LIMIT ? (uint64_t)value : 0;
}

/* These three give "-" if there is no such number. */
static inline short_text field_digits(const cJSON *object, const char *name)
{
    short_text out = {"-"};
    if (field_is_number(object, name)) {
        snprintf(out.text, sizeof out.text, "%" PRIu64, field_count(object, name));
    }
    return out;
}

static inline short_text field_size(const cJSON *object, const char *name)
{
    return field_is_number(object, name) ? text_size(field_count(object, name)) : (short_text){"-"};
}

static inline short_text field_duration(const cJSON *object, const char *name)
{
    return field_is_number(object, name) ? text_duration(field_count(object, name))
                                         : (short_text){"-"};
}

/* A step of one of the run's saves. A lone file that was given none has step 0, and gets "-". */
static inline short_text field_step(const cJSON *run, const cJSON *object, const char *name)
{
    if (field_flag(run, "only_files") && field_count(object, name) == 0) {
        return (short_text){"-"};
    }
    return field_digits(object, name);
}

/* " rank 3", or nothing for a job of one rank. */
static inline short_text field_rank(const cJSON *run)
{
    short_text out = {""};
    if (field_count(run, "ranks") > 1 || field_count(run, "rank") > 0) {
        snprintf(out.text, sizeof out.text, " rank %" PRIu64, field_count(run, "rank"));
    }
    return out;
}

#endif
