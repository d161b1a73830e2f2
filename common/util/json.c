/* A text is parsed in three passes: a scan of its bytes, cJSON, and a check of each object's keys.
 *
 * The first and the last refuse what cJSON would accept and get wrong: invalid UTF-8, an escape
 * that cuts a string short, a key that is there twice, and input that costs unbounded stack or
 * memory. Only errno tells a failed allocation from wrong text. */
#include "common/util/json.h"

#include <assert.h>
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/size.h"
#include "common/util/text.h"

/* cJSON takes 80 bytes for a value that two bytes spell, so their number needs a bound too. */
enum { MAX_DEPTH = 16, MAX_KEYS = 512, MAX_VALUES = 400000, MAX_LARGE_VALUES = 8000000 };

/* Whether the escape at text[0] is one that cJSON would silently turn into the string's end. */
static bool is_bad_escape(const char *text, size_t available)
{
    if (available < 2 || text[1] != 'u') {
        return false;
    }
    for (size_t i = 2; i < 6; i++) {
        if (i >= available || !isxdigit((unsigned char)text[i])) {
            return true;
        }
    }
    return memcmp(text + 2, "0000", 4) == 0;
}

/* Returns what is wrong that cJSON would let through, or NULL. */
static const char *scan(const char *text, size_t length, int max_values)
{
    if (!text_is_utf8(text, length)) {
        return "it is not UTF-8";
    }
    bool quoted = false;
    int depth = 0;
    int values = 0;
    for (size_t i = 0; i < length; i++) {
        const unsigned char c = (unsigned char)text[i];
        if (c < 0x20 && (quoted || (c != '\t' && c != '\r' && c != '\n'))) {
            return "it holds a control character";
        }
        if (quoted && c == '\\') {
            if (is_bad_escape(text + i, length - i)) {
                return "it holds a NUL or a malformed \\u escape";
            }
            i++;
        } else if (c == '"') {
            quoted = !quoted;
        } else if (!quoted) {
            values += c == ',' || c == '{' || c == '[';
            if (values > max_values) {
                return "it holds too many values";
            }
            depth += (c == '{' || c == '[') - (c == '}' || c == ']');
            if (depth > MAX_DEPTH) {
                return "it is nested too deeply";
            }
        }
    }
    return NULL;
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_DEPTH */
static const char *check_keys(const cJSON *node)
{
    int count = 0;
    for (const cJSON *child = node->child; child != NULL; child = child->next) {
        if (cJSON_IsObject(node) && ++count > MAX_KEYS) {
            return "an object has too many keys";
        }
        if (cJSON_IsObject(node) && json_find(node, child->string) != child) {
            return "an object has the same key twice";
        }
        const char *problem = check_keys(child);
        if (problem != NULL) {
            return problem;
        }
    }
    return NULL;
}

static int compare_keys(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_DEPTH */
static ckptd_code check_many_keys(const cJSON *node, ckptd_code bad_code, ckptd_error *error)
{
    ARRAY(const char *) keys = {0};
    ckptd_code code = CKPTD_OK;
    for (const cJSON *child = node->child; code == CKPTD_OK && child != NULL; child = child->next) {
        if (cJSON_IsObject(node) && !array_push(&keys, child->string)) {
            code = error_no_memory(error);
        } else {
            code = check_many_keys(child, bad_code, error);
        }
    }
    if (keys.count > 1) {
        qsort((void *)keys.items, keys.count, sizeof *keys.items, compare_keys);
    }
    for (size_t i = 1; code == CKPTD_OK && i < keys.count; i++) {
        if (strcmp(keys.items[i - 1], keys.items[i]) == 0) {
            code = error_set(error, bad_code, "the name '%.200s' is there twice", keys.items[i]);
        }
    }
    free((void *)keys.items);
    return code;
}

static const char *check_root(const cJSON *root, const char *rest, const char *end)
{
    if (root == NULL) {
        return "its syntax is wrong";
    }
    if (!cJSON_IsObject(root)) {
        return "it is another kind of value";
    }
    while (rest < end && isspace((unsigned char)*rest)) {
        rest++;
    }
    return rest < end ? "more text follows it" : NULL;
}

static ckptd_code refuse(ckptd_code bad_code, const char *problem, ckptd_error *error)
{
    return error_set(error, bad_code, "not a JSON object: %s", problem);
}

/* All but the check of keys. *rest is where cJSON stopped, and NULL if it did not start. */
static ckptd_code parse(const char *text, size_t length, int max_values, ckptd_code bad_code,
                        cJSON **object, const char **rest, ckptd_error *error)
{
    *object = NULL;
    *rest = NULL;
    errno = 0;
    const char *problem = scan(text, length, max_values);
    if (problem != NULL && errno == ENOMEM) {
        return error_no_memory(error);
    }
    if (problem != NULL) {
        return refuse(bad_code, problem, error);
    }
    /* Older cJSON reads past a text that stops in the middle of an object. */
    size_t end = length;
    while (end > 0 && isspace((unsigned char)text[end - 1])) {
        end--;
    }
    if (end == 0 || text[end - 1] != '}') {
        return refuse(bad_code, "it does not end with a brace", error);
    }
    cJSON *root = cJSON_ParseWithLengthOpts(text, length, rest, false);
    if (root == NULL && errno == ENOMEM) {
        return error_no_memory(error);
    }
    problem = check_root(root, *rest, text + length);
    if (problem != NULL) {
        cJSON_Delete(root);
        return refuse(bad_code, problem, error);
    }
    *object = root;
    return CKPTD_OK;
}

ckptd_code json_parse(const char *text, size_t length, ckptd_code bad_code, cJSON **object,
                      ckptd_error *error)
{
    const char *rest = NULL;
    TRY(parse(text, length, MAX_VALUES, bad_code, object, &rest, error));
    assert(*object != NULL);
    const char *problem = check_keys(*object);
    if (problem == NULL) {
        return CKPTD_OK;
    }
    cJSON_Delete(*object);
    *object = NULL;
    return refuse(bad_code, problem, error);
}

ckptd_code json_parse_large(const char *text, size_t length, ckptd_code bad_code, cJSON **object,
                            ckptd_error *error)
{
    const char *rest = NULL;
    if (parse(text, length, MAX_LARGE_VALUES, bad_code, object, &rest, error) != CKPTD_OK) {
        size_t line = 1;
        for (const char *at = text; rest != NULL && at < rest; at++) {
            line += *at == '\n';
        }
        if (line > 1) {
            error_format_suffix(error, ", near line %zu", line);
        }
        return error_code(error);
    }
    if (check_many_keys(*object, bad_code, error) == CKPTD_OK) {
        return CKPTD_OK;
    }
    cJSON_Delete(*object);
    *object = NULL;
    return error_code(error);
}

void json_reject(json_in *in, const char *key, const char *expected)
{
    if (in->code == CKPTD_OK) {
        in->code = error_set(in->error, in->bad_code, "\"%s\" must be %s", key, expected);
    }
}

const cJSON *json_find(const cJSON *object, const char *key)
{
    return cJSON_IsObject(object) ? cJSON_GetObjectItemCaseSensitive(object, key) : NULL;
}

uint64_t json_as_count(json_in *in, const cJSON *item, const char *key)
{
    const double value = cJSON_IsNumber(item) ? item->valuedouble : -1;
    if (value >= 0 && value < (double)COUNT_LIMIT && (double)(uint64_t)value == value) {
        return (uint64_t)value;
    }
    json_reject(in, key, "a whole number from 0 to 10^15 - 1");
    return 0;
}

uint64_t json_count(json_in *in, const cJSON *object, const char *key)
{
    return json_as_count(in, json_find(object, key), key);
}

uint64_t json_count_or(json_in *in, const cJSON *object, const char *key, uint64_t absent)
{
    const cJSON *item = json_find(object, key);
    return item == NULL ? absent : json_as_count(in, item, key);
}

bool json_flag(json_in *in, const cJSON *object, const char *key)
{
    const cJSON *item = json_find(object, key);
    if (item != NULL && !cJSON_IsBool(item)) {
        json_reject(in, key, "true or false");
    }
    return cJSON_IsTrue(item);
}

static const cJSON *find_typed(json_in *in, const cJSON *object, const char *key, int type,
                               const char *expected)
{
    const cJSON *item = json_find(object, key);
    if (item == NULL || (item->type & type) == 0) {
        json_reject(in, key, expected);
        return NULL;
    }
    return item;
}

const char *json_text(json_in *in, const cJSON *object, const char *key)
{
    const cJSON *item = find_typed(in, object, key, cJSON_String, "a string");
    return item == NULL ? "" : item->valuestring;
}

const cJSON *json_object(json_in *in, const cJSON *object, const char *key)
{
    return find_typed(in, object, key, cJSON_Object, "an object");
}

const cJSON *json_array(json_in *in, const cJSON *object, const char *key)
{
    return find_typed(in, object, key, cJSON_Array, "an array");
}

json_out json_begin(void)
{
    cJSON *root = cJSON_CreateObject();
    return (json_out){root, root == NULL};
}

static cJSON *add(json_out *out, cJSON *parent, const char *key, cJSON *item)
{
    if (item == NULL || parent == NULL) {
        goto failed;
    }
    if (key == NULL && cJSON_AddItemToArray(parent, item)) {
        return item;
    }
    if (key != NULL && cJSON_AddItemToObject(parent, key, item)) {
        return item;
    }
failed:
    cJSON_Delete(item);
    out->failed = true;
    return NULL;
}

void json_add_count(json_out *out, cJSON *parent, const char *key, uint64_t value)
{
    add(out, parent, key, cJSON_CreateNumber((double)size_min(value, COUNT_LIMIT - 1)));
}

void json_add_flag(json_out *out, cJSON *parent, const char *key, bool value)
{
    add(out, parent, key, cJSON_CreateBool(value));
}

void json_add_text(json_out *out, cJSON *parent, const char *key, const char *value)
{
    const cJSON *item = add(out, parent, key, cJSON_CreateString(value));
    if (item != NULL) {
        text_repair_utf8(item->valuestring);
    }
}

void json_add_null(json_out *out, cJSON *parent, const char *key)
{
    add(out, parent, key, cJSON_CreateNull());
}

cJSON *json_add_object(json_out *out, cJSON *parent, const char *key)
{
    return add(out, parent, key, cJSON_CreateObject());
}

cJSON *json_add_array(json_out *out, cJSON *parent, const char *key)
{
    return add(out, parent, key, cJSON_CreateArray());
}

void json_end(json_out *out, buffer *text)
{
    char *printed = out->failed ? NULL : cJSON_PrintUnformatted(out->root);
    if (printed == NULL) {
        text->failed = true;
    } else {
        buffer_append_text(text, printed);
        buffer_append_text(text, "\n");
    }
    cJSON_free(printed);
    cJSON_Delete(out->root);
    out->root = NULL;
}

void json_quote(buffer *text, const char *value)
{
    buffer_append_text(text, "\"");
    while (*value != '\0') {
        size_t plain = 0;
        while ((unsigned char)value[plain] >= 0x20 && value[plain] != '"' && value[plain] != '\\') {
            plain++;
        }
        buffer_append(text, value, plain);
        value += plain;
        if (*value != '\0') {
            buffer_printf(text, "\\u%04x", (unsigned)*value++);
        }
    }
    buffer_append_text(text, "\"");
}
