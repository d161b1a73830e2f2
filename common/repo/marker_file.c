#include "common/repo/marker_file.h"

#include "common/fs/file.h"
#include "common/util/size.h"

#define MAX_NOTE_BYTES (16 * KIB)

ckptd_code marker_file_write(const folder *parent, const char *name, json_out *checkpoint_index,
                             ckptd_error *error)
{
    buffer text = {0};
    json_end(checkpoint_index, &text);
    file draft = FILE_CLOSED;
    ckptd_code code =
        text.failed ? error_no_memory(error) : file_create_draft(parent, &draft, error);
    if (code == CKPTD_OK) {
        code = file_write(&draft, text.data, text.size, 0, error);
        file_close(&draft);
        code = code == CKPTD_OK ? folder_rename(parent, draft.name, name, error) : code;
    }
    buffer_free(&text);
    return code;
}

ckptd_code marker_file_read(const folder *parent, const char *name, cJSON **checkpoint_index,
                            ckptd_error *error)
{
    *checkpoint_index = NULL;
    file opened;
    uint64_t size_bytes = 0;
    TRY(file_open(parent, name, &opened, &size_bytes, error));
    char text[MAX_NOTE_BYTES];
    size_bytes = size_min(size_bytes, sizeof text);
    const ckptd_code code = file_read(&opened, text, size_bytes, 0, error);
    file_close(&opened);
    TRY(code);
    return json_parse(text, size_bytes, CKPTD_ERR_DAMAGED, checkpoint_index, error);
}
