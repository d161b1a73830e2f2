#include "client/lib/export/attachments.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "common/reader/reader.h"
#include "common/util/text.h"

#define PREFIX "%files/"

char *attachments_entry_name(arena *memory, const char *path)
{
    const bool is_utf8 = text_is_utf8(path, strlen(path));
    buffer name = {0};
    buffer_append_text(&name, PREFIX);
    for (const char *at = path; *at != '\0'; at++) {
        const unsigned char byte = (unsigned char)*at;
        if (byte < 0x20 || byte == 0x7f || byte == '%' || (byte >= 0x80 && !is_utf8)) {
            buffer_printf(&name, "%%%02X", byte);
        } else {
            buffer_append(&name, at, 1);
        }
    }
    char *kept = name.failed ? NULL : arena_strdup(memory, name.data);
    buffer_free(&name);
    return kept;
}

static void unescape(char *path)
{
    char *end = path;
    for (; *path != '\0'; path++) {
        if (path[0] == '%' && isxdigit((unsigned char)path[1]) &&
            isxdigit((unsigned char)path[2])) {
            *end++ = (char)strtol((const char[]){path[1], path[2], '\0'}, NULL, 16);
            path += 2;
        } else {
            *end++ = *path;
        }
    }
    *end = '\0';
}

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
    for (size_t i = 0; i < reader_count(reader); i++) {
        const ckptd_entry *entry = reader_entry(reader, i);
        if (entry->dtype != CKPTD_BYTES || strncmp(entry->name, PREFIX, strlen(PREFIX)) != 0) {
            continue;
        }
        char *path = arena_strdup(&found->names, entry->name + strlen(PREFIX));
        if (path == NULL) {
            return error_no_memory(error);
        }
        unescape(path);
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
        const ckptd_code code =
            name[0] == '\0' ? CKPTD_OK : write_file(item, &parent, name, writer, error);
        folder_close(&parent);
        TRY(code);
    }
    return CKPTD_OK;
}
