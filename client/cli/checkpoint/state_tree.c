#include "client/cli/checkpoint/state_tree.h"

#include <stdlib.h>
#include <string.h>

#include "client/cli/ui/alloc.h"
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
static void descend(state_tree *tree, const char *level)
{
    uint64_t number = 0;
    const char *rest = text_parse_count(level, &number);
    buffer_append_text(&tree->structure, "[\"dict\",[");
    if (rest != NULL && *rest == '\0' && (level[0] != '0' || level[1] == '\0')) {
        buffer_append_text(&tree->structure, level);
        buffer_append_text(&tree->prefix, level);
    } else {
        json_quote(&tree->structure, level);
        append_level(&tree->prefix, level, 0);
    }
    buffer_append_text(&tree->structure, "],[");
    buffer_append_text(&tree->prefix, "/");
    tree->depth++;
}

ckptd_code state_tree_begin(state_tree *tree, const char *key, ckptd_error *error)
{
    *tree = (state_tree){0};
    buffer_append_text(&tree->structure, "{\"version\":1,\"root\":");
    char *rest = *key != '\0' ? alloc_check(arena_strdup(&tree->names, key)) : NULL;
    while (rest != NULL) {
        const char *level = strsep(&rest, "/");
        if (*level == '\0' || tree->depth == MAX_DEPTH) {
            return error_set(error, CKPTD_ERR_INVALID,
                             "the key '%.200s' has an empty level, or over %d levels", key,
                             MAX_DEPTH);
        }
        descend(tree, level);
    }
    buffer_append_text(&tree->structure, "[\"dict\",[");
    return CKPTD_OK;
}

const char *state_tree_add(state_tree *tree, const char *key)
{
    buffer text = {0};
    buffer_append_text(&text, tree->prefix.data != NULL ? tree->prefix.data : "");
    append_level(&text, key, tree->count);
    const char *name = alloc_check(arena_strdup(&tree->names, alloc_text(&text)));
    buffer_free(&text);

    const char *comma = tree->count++ > 0 ? "," : "";
    buffer_append_text(&tree->structure, comma);
    json_quote(&tree->structure, key);
    buffer_printf(&tree->values, "%s[\"tensor\",", comma);
    json_quote(&tree->values, name);
    buffer_append_text(&tree->values, "]");
    return name;
}

ckptd_code state_tree_finish(state_tree *tree, ckptd_error *error)
{
    buffer_printf(&tree->structure, "],[%s]]", tree->values.data != NULL ? tree->values.data : "");
    for (size_t i = 0; i < tree->depth; i++) {
        buffer_append_text(&tree->structure, "]]");
    }
    buffer_append_text(&tree->structure, "}");

    if (tree->prefix.size > 0) {
        tree->prefix.data[--tree->prefix.size] = '\0';
    }
    buffer_append_text(&tree->records, "{\"models\":[{\"key\":");
    json_quote(&tree->records, tree->prefix.size > 0 ? tree->prefix.data : "");
    buffer_append_text(&tree->records, "}]}");
    if (tree->structure.failed || tree->records.failed || tree->prefix.failed ||
        tree->values.failed) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

void state_tree_free(state_tree *tree)
{
    buffer_free(&tree->structure);
    buffer_free(&tree->records);
    buffer_free(&tree->prefix);
    buffer_free(&tree->values);
    arena_free(&tree->names);
}
