#include "common/format/side_file.h"

#include <string.h>

#include "common/format/meta.h"
#include "common/format/names.h"
#include "common/format/required_file.h"
#include "common/fs/file.h"
#include "common/util/size.h"
#include "common/util/text.h"

#define PIECE_BYTES (64 * KIB)

ckptd_code side_file_check_name(const char *name, ckptd_error *error)
{
    TRY(meta_check_file_name(name, "side file", error));
    if (strcmp(name, NAME_MANIFEST) == 0 || strncmp(name, "rank-", strlen("rank-")) == 0) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "a side file cannot be called '%s': the format uses such names", name);
    }
    return CKPTD_OK;
}

const char *side_file_read_name(json_in *in, const cJSON *line)
{
    const char *name = json_text(in, line, "file");
    ckptd_error ignored;
    if (side_file_check_name(name, &ignored) != CKPTD_OK) {
        json_reject(in, "file", "a plain name");
    }
    return name;
}

ckptd_code side_file_check_all(const ckptd_file *files, size_t count, ckptd_error *error)
{
    TRY(meta_check_count(files, count, CKPTD_MAX_FILES, "side files", error));
    uint64_t total_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        TRY(side_file_check_name(files[i].name, error));
        for (size_t j = 0; j < i; j++) {
            if (strcmp(files[i].name, files[j].name) == 0) {
                return error_set(error, CKPTD_ERR_INVALID, "two side files are called '%s'",
                                 files[i].name);
            }
        }
        if (!size_fits(total_bytes, files[i].size_bytes, CKPTD_MAX_FILE_BYTES)) {
            return error_set(error, CKPTD_ERR_LIMIT, "with '%s', the side files take over %s",
                             files[i].name, text_size(CKPTD_MAX_FILE_BYTES).text);
        }
        total_bytes += files[i].size_bytes;
    }
    return CKPTD_OK;
}

ckptd_code side_file_write(const folder *save, const ckptd_file *source, file_record *record,
                           ckptd_error *error)
{
    file created;
    TRY(file_create(save, source->name, false, &created, error));
    hash_stream stream;
    hash_start(&stream);
    for (uint64_t at = 0; at < source->size_bytes; at += PIECE_BYTES) {
        char piece[PIECE_BYTES];
        const size_t size = size_min(sizeof piece, source->size_bytes - at);
        memcpy(piece, (const char *)source->data + at, size);
        hash_update(&stream, piece, size);
        if (file_write(&created, piece, size, at, error) != CKPTD_OK) {
            file_close(&created);
            return error_code(error);
        }
    }
    *record = (file_record){source->size_bytes, hash_digest(&stream)};
    return file_finish(&created, error);
}

ckptd_code side_file_read(store checkpoint, const char *name, const file_record *record, void *data,
                          ckptd_error *error)
{
    char spare[PIECE_BYTES];
    const file_pass pass = {.buffer = data != NULL ? data : spare,
                            .read_bytes = PIECE_BYTES,
                            .keeps_all = data != NULL};
    return required_file_check(checkpoint, name, record, &pass, error);
}
