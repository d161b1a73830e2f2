#include "client/lib/export/attachments.h"

#include <string.h>

#include "common/interop/model_folder.h"
#include "common/reader/reader.h"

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

ckptd_code attachments_announce(const ckptd_reader *reader, weights *found, output *out,
                                ckptd_error *error)
{
    static const char prefix[] = MODEL_FOLDER_ATTACHMENT_PREFIX;
    for (size_t i = 0; i < reader_count(reader); i++) {
        const ckptd_entry *entry = reader_entry(reader, i);
        if (entry->dtype != CKPTD_BYTES || strncmp(entry->name, prefix, strlen(prefix)) != 0) {
            continue;
        }
        char *path = model_folder_attachment_path(&found->names, entry->name);
        if (path == NULL) {
            return error_no_memory(error);
        }
        if (!stays_inside(path)) {
            return error_set(error, CKPTD_ERR_DAMAGED,
                             "'%.500s' is not the name of a file inside the export", entry->name);
        }
        /* NOLINTNEXTLINE(bugprone-multi-level-implicit-pointer-conversion) */
        if (!array_push(&out->expected, path) ||
            !array_push(&found->list, ((weight){path, entry, CKPTD_BYTES, entry->size_bytes}))) {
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
        TRY(output_make_parents(&out->draft, item->name, &parent, &name, error));
        ckptd_code code = CKPTD_OK;
        if (name[0] != '\0') {
            code = write_file(item, &parent, name, writer, error);
        }
        folder_close(&parent);
        TRY(code);
    }
    return CKPTD_OK;
}
