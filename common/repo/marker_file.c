#include "common/repo/marker_file.h"

#include "common/fs/file.h"
#include "common/util/size.h"

#define MAX_MARKER_BYTES (16 * KIB)

ckptd_code marker_file_write(const folder *parent, const char *name, json_out *contents,
                             ckptd_error *error)
{
    buffer text = {0};
    json_end(contents, &text);
    file draft = FILE_CLOSED;
    ckptd_code code = CKPTD_OK;
    if (text.failed) {
        code = error_no_memory(error);
    } else if (file_create_draft(parent, &draft, error) != CKPTD_OK ||
               file_write(&draft, text.data, text.size, 0, error) != CKPTD_OK) {
        code = error_code(error);
    }
    file_close(&draft);
    buffer_free(&text);
    TRY(code);
    return folder_rename(parent, draft.name, name, error);
}

ckptd_code marker_file_read(const folder *parent, const char *name, cJSON **contents,
                            ckptd_error *error)
{
    *contents = NULL;
    file opened;
    uint64_t size_bytes = 0;
    TRY(file_open(parent, name, &opened, &size_bytes, error));
    char text[MAX_MARKER_BYTES];
    size_bytes = size_min(size_bytes, sizeof text);
    const ckptd_code code = file_read(&opened, text, size_bytes, 0, error);
    file_close(&opened);
    TRY(code);
    return json_parse(text, size_bytes, CKPTD_ERR_DAMAGED, contents, error);
}
