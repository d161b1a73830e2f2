/* cJSON with its traps closed: strict parsing, exact integers, and no field lost in silence. */
#ifndef CKPTD_UTIL_JSON_H
#define CKPTD_UTIL_JSON_H

#include <cjson/cJSON.h>

#include "common/util/buffer.h"

/* Parses one object. Refuses invalid UTF-8, NUL, duplicate keys, deep nesting and trailing text
 * with `bad_code`. The caller deletes *object. */
ckptd_code json_parse(const char *text, size_t length, ckptd_code bad_code, cJSON **object,
                      ckptd_error *error);

/* The same for a document with a key per tensor: an object may have any number of keys, and the
 * error says where the syntax is wrong and which key is there twice. */
ckptd_code json_parse_large(const char *text, size_t length, ckptd_code bad_code, cJSON **object,
                            ckptd_error *error);

/* Reads fields. The first one that is missing or wrong sets `error` and `code`, and gives a
 * harmless value, so a run of reads needs one check, at its end. */
typedef struct json_in {
    ckptd_code bad_code;
    ckptd_error *error;
    ckptd_code code;
} json_in;

/* Records that the field `key` is not `expected`, unless an earlier field was wrong. */
void json_reject(json_in *in, const char *key, const char *expected);

/* NULL if absent. */
const cJSON *json_find(const cJSON *object, const char *key);
/* An integer in [0, 10^15). `key` names `item` in the error. */
uint64_t json_as_count(json_in *in, const cJSON *item, const char *key);
uint64_t json_count(json_in *in, const cJSON *object, const char *key);
uint64_t json_count_or(json_in *in, const cJSON *object, const char *key, uint64_t absent);
/* False if absent. */
bool json_flag(json_in *in, const cJSON *object, const char *key);
const char *json_text(json_in *in, const cJSON *object, const char *key);
const cJSON *json_object(json_in *in, const cJSON *object, const char *key);
const cJSON *json_array(json_in *in, const cJSON *object, const char *key);

/* Builds a tree. Running out of memory is remembered, and reported by json_end. A NULL key
 * appends to an array. */
typedef struct json_out {
    cJSON *root;
    bool failed;
} json_out;

json_out json_begin(void);
void json_add_count(json_out *out, cJSON *parent, const char *key, uint64_t value);
void json_add_flag(json_out *out, cJSON *parent, const char *key, bool value);
/* Invalid UTF-8 is repaired. */
void json_add_text(json_out *out, cJSON *parent, const char *key, const char *value);
void json_add_null(json_out *out, cJSON *parent, const char *key);
cJSON *json_add_object(json_out *out, cJSON *parent, const char *key);
cJSON *json_add_array(json_out *out, cJSON *parent, const char *key);
/* Appends the tree to `text` as one line, or sets text->failed, and deletes the tree. */
void json_end(json_out *out, buffer *text);

/* Appends valid UTF-8 as a JSON string, for lines that are too many to build as trees. */
void json_quote(buffer *text, const char *value);

#endif
