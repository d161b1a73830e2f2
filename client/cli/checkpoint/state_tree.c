#include "client/cli/checkpoint/state_tree.h"

#include <stdlib.h>
#include <string.h>

#include "client/cli/ui/output.h"
#include "common/util/json.h"
#include "common/util/text.h"

enum { MAX_LEVEL_BYTES = 512, MAX_DEPTH = 32 };

static bool looks_like_integer(const char *key)
{
    key += *key == '-';
    return *key != '\0' && key[strspn(key, "0123456789")] == '\0';
}

static void append_level(buffer *name, const char *key, size_t position)
{
    const size_t start = name->size;
    const bool is_integer = looks_like_integer(key);
    for (const char *at = key; *at != '\0'; at++) {
        const unsigned char c = (unsigned char)*at;
        if (c < 0x20 || c == 0x7f || c == '%' || c == '/' || (is_integer && at == key)) {
            buffer_printf(name, "%%%02X", c);
        } else {
            buffer_append(name, at, 1);
        }
    }
    if (*key == '\0') {
        buffer_append_text(name, "%");
    } else if (name->size - start > MAX_LEVEL_BYTES) {
        name->size = start;
        buffer_printf(name, "%%#%zu", position);
    }
}

/* In a key path, a number stands for an int key. */
static void descend(tree *made, const char *level)
{
    uint64_t number = 0;
    const char *rest = text_parse_count(level, &number);
    buffer_append_text(&made->structure, "[\"dict\",[");
    if (rest != NULL && *rest == '\0' && (level[0] != '0' || level[1] == '\0')) {
        buffer_append_text(&made->structure, level);
        buffer_append_text(&made->prefix, level);
    } else {
        json_quote(&made->structure, level);
        append_level(&made->prefix, level, 0);
    }
    buffer_append_text(&made->structure, "],[");
    buffer_append_text(&made->prefix, "/");
    made->depth++;
}

ckptd_code state_tree_begin(tree *made, const char *key, ckptd_error *error)
{
    *made = (tree){0};
    buffer_append_text(&made->structure, "{\"version\":1,\"root\":");
    char *rest = *key != '\0' ? output_allocated(arena_strdup(&made->names, key)) : NULL;
    while (rest != NULL) {
        const char *level = strsep(&rest, "/");
        if (*level == '\0' || made->depth == MAX_DEPTH) {
            return error_set(error, CKPTD_ERR_INVALID,
                             "the key '%.200s' has an empty level, or over %d levels", key,
                             MAX_DEPTH);
        }
        descend(made, level);
    }
    buffer_append_text(&made->structure, "[\"dict\",[");
    return CKPTD_OK;
}

const char *state_tree_add(tree *made, const char *key)
{
    buffer text = {0};
    buffer_append_text(&text, made->prefix.data != NULL ? made->prefix.data : "");
    append_level(&text, key, made->count);
    const char *name = output_allocated(text.failed ? NULL : arena_strdup(&made->names, text.data));
    buffer_free(&text);

    const char *comma = made->count++ > 0 ? "," : "";
    buffer_append_text(&made->structure, comma);
    json_quote(&made->structure, key);
    buffer_printf(&made->values, "%s[\"tensor\",", comma);
    json_quote(&made->values, name);
    buffer_append_text(&made->values, "]");
    return name;
}

ckptd_code state_tree_finish(tree *made, ckptd_error *error)
{
    buffer_printf(&made->structure, "],[%s]]", made->values.data != NULL ? made->values.data : "");
    for (size_t i = 0; i < made->depth; i++) {
        buffer_append_text(&made->structure, "]]");
    }
    buffer_append_text(&made->structure, "}");

    if (made->prefix.size > 0) {
        made->prefix.data[--made->prefix.size] = '\0';
    }
    buffer_append_text(&made->records, "{\"models\":[{\"key\":");
    json_quote(&made->records, made->prefix.size > 0 ? made->prefix.data : "");
    buffer_append_text(&made->records, "}]}");
    return made->structure.failed || made->records.failed || made->prefix.failed ||
                   made->values.failed
               ? error_no_memory(error)
               : CKPTD_OK;
}

void state_tree_free(tree *made)
{
    buffer_free(&made->structure);
    buffer_free(&made->records);
    buffer_free(&made->prefix);
    buffer_free(&made->values);
    arena_free(&made->names);
}
