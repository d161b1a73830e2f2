#include "common/format/side_file.h"

#include <string.h>

#include "common/format/meta.h"
#include "common/format/names.h"
#include "common/format/required_file.h"
#include "common/util/size.h"
#include "common/util/text.h"

#define PIECE_BYTES (64 * KIB)

static ckptd_code check_name(const char *name, ckptd_error *error)
{
    TRY(meta_check_file_name(name, "side file", error));
    return strcmp(name, NAME_MANIFEST) != 0 && strncmp(name, "rank-", strlen("rank-")) != 0
               ? CKPTD_OK
               : error_set(error, CKPTD_ERR_INVALID,
                           "a side file cannot be called '%s': the format uses such names", name);
}

const char *side_file_read_name(json_in *in, const cJSON *line)
{
    const char *name = json_text(in, line, "file");
    ckptd_error ignored;
    if (check_name(name, &ignored) != CKPTD_OK) {
        json_reject(in, "file", "a plain name");
    }
    return name;
}

ckptd_code side_file_check_all(const ckptd_file *files, size_t count, ckptd_error *error)
{
    TRY(meta_check_count(files, count, CKPTD_MAX_FILES, "side files", error));
    uint64_t total_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        TRY(check_name(files[i].name, error));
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
    ckptd_code code = CKPTD_OK;
    for (uint64_t at = 0; code == CKPTD_OK && at < source->size_bytes; at += PIECE_BYTES) {
        char piece[PIECE_BYTES];
        const size_t size = size_min(sizeof piece, source->size_bytes - at);
        memcpy(piece, (const char *)source->data + at, size);
        hash_update(&stream, piece, size);
        code = file_write(&created, piece, size, at, error);
    }
    *record = (file_record){source->size_bytes, hash_digest(&stream)};
    if (code == CKPTD_OK) {
        code = file_finish(&created, error);
    }
    file_close(&created);
    return code;
}

ckptd_code side_file_read(const folder *checkpoint, const char *name, const file_record *record,
                          void *data, ckptd_error *error)
{
    file opened;
    TRY(required_file_open(checkpoint, name, record->size_bytes, &opened, error));
    hash_stream stream;
    hash_start(&stream);
    ckptd_code code = CKPTD_OK;
    for (uint64_t at = 0; code == CKPTD_OK && at < record->size_bytes; at += PIECE_BYTES) {
        char spare[PIECE_BYTES];
        char *piece = data != NULL ? (char *)data + at : spare;
        const size_t size = size_min(sizeof spare, record->size_bytes - at);
        code = file_read(&opened, piece, size, at, error);
        hash_update(&stream, piece, code == CKPTD_OK ? size : 0);
    }
    file_close(&opened);
    if (code == CKPTD_OK && !hash_equal(hash_digest(&stream), record->hash)) {
        error_format(error, CKPTD_ERR_DAMAGED, "its hash is wrong");
        return required_file_blame(&opened, error);
    }
    return code;
}
