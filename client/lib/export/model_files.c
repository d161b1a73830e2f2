#include "client/lib/export/model_files.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/interop/key_path.h"
#include "common/interop/model_folder.h"
#include "common/reader/reader.h"
#include "common/util/size.h"

/* The model's own "config@<key>.json" outranks a plain "config.json", which may be anything. */
static const ckptd_file *find(const ckptd_reader *reader, const choice *chosen, const char *name)
{
    char own[CKPTD_MAX_KEY_BYTES + 2];
    const char *ending = strrchr(name, '.');
    snprintf(own, sizeof own, "%.*s@%s%s", (int)(ending - name), name, chosen->key, ending);
    const ckptd_file *plain = NULL;
    const ckptd_file *each = NULL;
    for (size_t i = 0; (each = reader_file(reader, i)) != NULL; i++) {
        if (key_equal(each->name, own)) {
            return each;
        }
        if (chosen->owns_files && strcmp(each->name, name) == 0) {
            plain = each;
        }
    }
    return plain;
}

ckptd_code model_files_announce(const ckptd_reader *reader, const choice *chosen, output *out,
                                ckptd_error *error)
{
    const ckptd_file *config = find(reader, chosen, MODEL_FOLDER_CONFIG);
    const bool has_own_config = config != NULL && strcmp(config->name, MODEL_FOLDER_CONFIG) != 0;
    out->is_adapter =
        json_find(chosen->record, "adapter") != NULL ||
        (!has_own_config && find(reader, chosen, MODEL_FOLDER_ADAPTER_CONFIG) != NULL);
    const char *name = NULL;
    for (size_t i = 0; (name = model_folder_side_file(i)) != NULL; i++) {
        const bool fits =
            strcmp(name, out->is_adapter ? MODEL_FOLDER_CONFIG : MODEL_FOLDER_ADAPTER_CONFIG) != 0;
        /* NOLINTNEXTLINE(bugprone-multi-level-implicit-pointer-conversion) */
        if (fits && find(reader, chosen, name) != NULL && !array_push(&out->expected, name)) {
            return error_no_memory(error);
        }
    }
    return CKPTD_OK;
}

/* The length of `"dtype": "` or `"torch_dtype": "` at `text` if a float's name follows, else 0. */
static size_t dtype_field_length(const char *text)
{
    const char *at = text[0] == '"' && strncmp(text + 1, "torch_", 6) == 0 ? text + 7 : text + 1;
    if (text[0] != '"' || strncmp(at, "dtype\"", 6) != 0) {
        return 0;
    }
    at += 6 + strspn(at + 6, ": \t\r\n");
    for (int dtype = CKPTD_FLOAT16; at[0] == '"' && dtype <= CKPTD_FLOAT64; dtype++) {
        const char *name = ckptd_dtype_name((ckptd_dtype)dtype);
        if (strncmp(at + 1, name, strlen(name)) == 0 && at[1 + strlen(name)] == '"') {
            return (size_t)(at + 1 - text);
        }
    }
    return 0;
}

/* As text, since cJSON would turn 1.0 into 1, which a config's validation refuses. */
static void append_retyped(buffer *text, const char *config, ckptd_dtype dtype)
{
    while (*config != '\0') {
        const size_t length = dtype_field_length(config);
        buffer_append(text, config, size_max(length, 1));
        config += size_max(length, 1);
        if (length > 0) {
            buffer_append_text(text, ckptd_dtype_name(dtype));
            config += strcspn(config, "\"");
        }
    }
}

static ckptd_code copy(ckptd_reader *reader, const ckptd_file *side, const char *name,
                       ckptd_dtype dtype, const output *out, ckptd_error *error)
{
    char *data = calloc(1, side->size_bytes + 1);
    if (data == NULL) {
        return error_no_memory(error);
    }
    buffer text = {0};
    ckptd_code code = reader_read_file(reader, side->name, data, error);
    if (dtype != 0 && strcmp(name, MODEL_FOLDER_CONFIG) == 0) {
        append_retyped(&text, data, dtype);
    } else {
        buffer_append(&text, data, side->size_bytes);
    }
    if (code == CKPTD_OK) {
        code = output_write(out, name, &text, error);
    }
    buffer_free(&text);
    free(data);
    return code;
}

ckptd_code model_files_write(ckptd_reader *reader, const choice *chosen, ckptd_dtype dtype,
                             const output *out, ckptd_error *error)
{
    for (size_t i = 0; i < out->expected.count; i++) {
        const char *name = out->expected.items[i];
        const ckptd_file *side = find(reader, chosen, name);
        if (side != NULL) {
            TRY(copy(reader, side, name, dtype, out, error));
        }
    }
    return CKPTD_OK;
}
