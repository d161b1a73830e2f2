#include "client/lib/export/model_files.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/export/pretrained.h"
#include "common/fs/tree_copy.h"
#include "common/interop/key_path.h"
#include "common/interop/model_folder.h"
#include "common/reader/reader.h"
#include "common/util/hooks.h"
#include "common/util/size.h"

#define PIECE_BYTES MIB

/* The path of the side file with that name, or in a lone zip the name of such a member; or NULL. */
static const char *find_side_file(const ckptd_reader *reader, const char *name)
{
    const ckptd_file *side = NULL;
    for (size_t i = 0; (side = reader_file(reader, i)) != NULL; i++) {
        if (key_equal(side->name, name)) {
            return side->name;
        }
    }
    for (size_t i = 0; reader->info.kind == CKPTD_LONE_FILE && i < reader_count(reader); i++) {
        const ckptd_entry *entry = reader_entry(reader, i);
        const size_t skipped = strlen(STOCK_FILE_SIDE_PREFIX);
        if (stock_file_is_member(entry) && entry->size_bytes <= CKPTD_MAX_FILE_BYTES &&
            strncmp(entry->name, STOCK_FILE_SIDE_PREFIX, skipped) == 0 &&
            key_equal(entry->name + skipped, name)) {
            return entry->name;
        }
    }
    return NULL;
}

/* Such as "config@<key>.json". */
static const char *find_own(const ckptd_reader *reader, const choice *chosen, const char *name)
{
    char own[CKPTD_MAX_KEY_BYTES + 2];
    const char *ending = strrchr(name, '.');
    snprintf(own, sizeof own, "%.*s@%s%s", (int)(ending - name), name, chosen->key, ending);
    return find_side_file(reader, own);
}

/* The model's own file outranks one with the plain name, which may be anything. */
static const char *find(const ckptd_reader *reader, const choice *chosen, const char *name)
{
    const char *own = find_own(reader, chosen, name);
    return own == NULL && chosen->owns_files ? find_side_file(reader, name) : own;
}

/* `name` is NULL for a file that is left out. So is the config of the other kind of model, which
 * would mislead the loader. */
static ckptd_code add(const char *path, const char *name, model_files *found, output *out,
                      ckptd_error *error)
{
    const char *other_config = out->is_adapter ? MODEL_FOLDER_CONFIG : MODEL_FOLDER_ADAPTER_CONFIG;
    if (name == NULL || strcmp(name, other_config) == 0) {
        return CKPTD_OK;
    }
    /* NOLINTNEXTLINE(bugprone-multi-level-implicit-pointer-conversion) */
    if (!array_push(&out->expected, name) || !array_push(found, ((model_file){path, name}))) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

static ckptd_code add_whole_folder(const ckptd_reader *reader, const char *weights_path,
                                   model_files *found, output *out, ckptd_error *error)
{
    out->is_adapter = pretrained_is_adapter(weights_path);
    const ckptd_file *side = NULL;
    for (size_t i = 0; (side = reader_file(reader, i)) != NULL; i++) {
        const char *name =
            pretrained_exported_name(reader, weights_path, side->name, CKPTD_NO_FORMAT);
        TRY(add(side->name, name, found, out, error));
    }
    const stored_pack *other = NULL;
    for (size_t i = 0; (other = reader_captured_file(reader, i)) != NULL; i++) {
        const char *name =
            pretrained_exported_name(reader, weights_path, other->name, other->format);
        TRY(add(other->name, name, found, out, error));
    }
    return CKPTD_OK;
}

ckptd_code model_files_announce(const ckptd_reader *reader, const choice *chosen,
                                model_files *found, output *out, ckptd_error *error)
{
    if (chosen->pretrained != NULL) {
        return add_whole_folder(reader, chosen->pretrained, found, out, error);
    }
    const bool has_own_config = find_own(reader, chosen, MODEL_FOLDER_CONFIG) != NULL;
    out->is_adapter =
        json_find(chosen->record, "adapter") != NULL ||
        (!has_own_config && find(reader, chosen, MODEL_FOLDER_ADAPTER_CONFIG) != NULL);
    const char *name = NULL;
    for (size_t i = 0; (name = model_folder_side_file(i)) != NULL; i++) {
        const char *path = find(reader, chosen, name);
        if (path != NULL) {
            TRY(add(path, name, found, out, error));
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

typedef struct copier {
    ckptd_reader *reader;
    const ckptd_export_options *options;
    const output *out;
    char *piece;
    file created;
    buffer config;
} copier;

static ckptd_code pass_file(const copier *self, const char *path, const file_pass *pass,
                            ckptd_error *error)
{
    if (self->reader->info.kind != CKPTD_LONE_FILE) {
        return reader_pass_file(self->reader, path, pass, error);
    }
    const ckptd_entry *member = reader_find(self->reader, path);
    char *bytes = NULL;
    TRY(reader_read_opaque(self->reader, member, &bytes, error));
    const ckptd_code code = pass->on_read(pass->context, bytes, member->size_bytes, 0, error);
    free(bytes);
    return code;
}

static ckptd_code keep_piece(void *context, const char *bytes, size_t size_bytes, uint64_t offset,
                             ckptd_error *error)
{
    (void)offset;
    copier *self = context;
    buffer_append(&self->config, bytes, size_bytes);
    return self->config.failed ? error_no_memory(error) : CKPTD_OK;
}

static ckptd_code copy_retyped(copier *self, const model_file *config, ckptd_error *error)
{
    const file_pass pass = {
        .buffer = self->piece, .read_bytes = PIECE_BYTES, .on_read = keep_piece, .context = self};
    TRY(pass_file(self, config->path, &pass, error));
    buffer text = {0};
    append_retyped(&text, self->config.size > 0 ? self->config.data : "", self->options->dtype);
    const ckptd_code code = output_write(self->out, config->name, &text, error);
    buffer_free(&text);
    return code;
}

static ckptd_code write_piece(void *context, const char *bytes, size_t size_bytes, uint64_t offset,
                              ckptd_error *error)
{
    const copier *self = context;
    TRY(hooks_check(&self->options->hooks, error));
    return file_write(&self->created, bytes, size_bytes, offset, error);
}

static ckptd_code copy(copier *self, const model_file *item, ckptd_error *error)
{
    const file_pass pass = {
        .buffer = self->piece, .read_bytes = PIECE_BYTES, .on_read = write_piece, .context = self};
    folder parent;
    const char *name = NULL;
    TRY(tree_make_parents(&self->out->draft, item->name, &parent, &name, error));
    ckptd_code code = file_create(&parent, name, false, &self->created, error);
    if (code == CKPTD_OK) {
        code = pass_file(self, item->path, &pass, error);
    }
    if (code == CKPTD_OK) {
        code = file_finish(&self->created, error);
    }
    file_close(&self->created);
    folder_close(&parent);
    return code;
}

ckptd_code model_files_write(ckptd_reader *reader, const model_files *found,
                             const ckptd_export_options *options, const output *out,
                             ckptd_error *error)
{
    copier self = {reader, options, out, malloc(PIECE_BYTES), .created = FILE_CLOSED};
    ckptd_code code = self.piece != NULL ? CKPTD_OK : error_no_memory(error);
    for (size_t i = 0; code == CKPTD_OK && i < found->count; i++) {
        const model_file *item = &found->items[i];
        if (options->dtype != 0 && strcmp(item->name, MODEL_FOLDER_CONFIG) == 0) {
            code = copy_retyped(&self, item, error);
        } else {
            code = copy(&self, item, error);
        }
    }
    buffer_free(&self.config);
    free(self.piece);
    return code;
}
