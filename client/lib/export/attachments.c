#include "client/lib/export/attachments.h"

#include <string.h>

#include "common/fs/tree_copy.h"
#include "common/interop/key_path.h"
#include "common/interop/model_folder.h"
#include "common/reader/reader.h"

/* Below it, the Trainer's adapter keeps as arrays of bytes the files that are no side files. */
#define TRAINER_FILES_KEY "files"

static bool stays_inside(const char *path)
{
    do {
        const size_t length = strcspn(path, "/");
        if (length > NAME_MAX || (length <= 2 && strspn(path, ".") == length)) {
            return false;
        }
        path += length + (path[length] == '/');
    } while (*path != '\0');
    return true;
}

/* *path is NULL if the entry is no file to export. */
static ckptd_code find_path(const ckptd_entry *entry, const output *out, arena *names, char **path,
                            ckptd_error *error)
{
    static const char prefix[] = MODEL_FOLDER_ATTACHMENT_PREFIX;
    const char *rest = key_below(TRAINER_FILES_KEY, entry->name);
    const bool is_trainers = entry->dtype == CKPTD_UINT8 && entry->ndim == 1 && rest != NULL;
    *path = NULL;
    if (is_trainers) {
        *path = key_dotted(names, rest, true);
    } else if (entry->dtype == CKPTD_BYTES && strncmp(entry->name, prefix, strlen(prefix)) == 0) {
        *path = model_folder_attachment_path(names, entry->name);
    } else {
        return CKPTD_OK;
    }
    if (*path == NULL) {
        return error_no_memory(error);
    }
    if (is_trainers && (!model_folder_is_tokenizer_file(*path) || output_expects(out, *path))) {
        *path = NULL;
    }
    return CKPTD_OK;
}

ckptd_code attachments_announce(const ckptd_reader *reader, weights *found, output *out,
                                ckptd_error *error)
{
    for (size_t i = 0; i < reader_count(reader); i++) {
        const ckptd_entry *entry = reader_entry(reader, i);
        char *path = NULL;
        TRY(find_path(entry, out, &found->names, &path, error));
        if (path == NULL) {
            continue;
        }
        if (!stays_inside(path)) {
            return error_set(error, CKPTD_ERR_DAMAGED,
                             "'%.500s' is not the name of a file inside the export", entry->name);
        }
        /* NOLINTNEXTLINE(bugprone-multi-level-implicit-pointer-conversion) */
        if (!array_push(&out->expected, path) ||
            !array_push(&found->list, ((weight){path, entry, entry->dtype, entry->size_bytes}))) {
            return error_no_memory(error);
        }
        found->size_bytes += entry->size_bytes;
    }
    return CKPTD_OK;
}

static ckptd_code write_file(const weight *item, const folder *parent, const char *name,
                             tensor_writer *writer, ckptd_error *error)
{
    file created;
    TRY(file_create(parent, name, false, &created, error));
    ckptd_code code = tensor_writer_write(writer, item, 1, &created, 0, error);
    if (code == CKPTD_OK) {
        code = file_finish(&created, error);
    }
    file_close(&created);
    return code;
}

ckptd_code attachments_write(const weights *found, tensor_writer *writer, const output *out,
                             ckptd_error *error)
{
    for (size_t i = 0; i < found->list.count; i++) {
        const weight *item = &found->list.items[i];
        folder parent;
        const char *name = NULL;
        TRY(tree_make_parents(&out->draft, item->name, &parent, &name, error));
        ckptd_code code = CKPTD_OK;
        if (name[0] != '\0') {
            code = write_file(item, &parent, name, writer, error);
        }
        folder_close(&parent);
        TRY(code);
    }
    return CKPTD_OK;
}
