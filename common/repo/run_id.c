#include "common/repo/run_id.h"

#include "common/format/names.h"
#include "common/fs/file.h"
#include "common/repo/marker_file.h"

ckptd_code run_id_read(const folder *run, run_id *known, bool *is_stored, ckptd_error *error)
{
    *is_stored = false;
    cJSON *contents = NULL;
    const ckptd_code code = marker_file_read(run, NAME_RUN_ID, &contents, error);
    if (code == CKPTD_ERR_NOT_FOUND || code == CKPTD_ERR_DAMAGED) {
        return CKPTD_OK;
    }
    TRY(code);
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    run_id found = {.adopts_format_1 = json_flag(&in, contents, "adopts_format_1")};
    *is_stored = token_parse(json_text(&in, contents, "id"), &found.id) && in.code == CKPTD_OK;
    cJSON_Delete(contents);
    if (*is_stored) {
        *known = found;
    }
    return CKPTD_OK;
}

ckptd_code run_id_write(const folder *run, const folder *drafts, const char *drafts_path,
                        const run_id *known, ckptd_error *error)
{
    json_out contents = json_begin();
    json_add_text(&contents, contents.root, "id", known->id.text);
    json_add_flag(&contents, contents.root, "adopts_format_1", known->adopts_format_1);
    buffer text = {0};
    json_end(&contents, &text);
    file draft = FILE_CLOSED;
    ckptd_code code = CKPTD_OK;
    if (text.failed) {
        code = error_no_memory(error);
    } else if (file_create_draft(drafts, &draft, error) != CKPTD_OK ||
               file_write(&draft, text.data, text.size, 0, error) != CKPTD_OK ||
               file_finish(&draft, error) != CKPTD_OK) {
        code = error_code(error);
    }
    file_close(&draft);
    buffer_free(&text);
    TRY(code);
    TRY(folder_rename(run, name_in(drafts_path, draft.name).text, NAME_RUN_ID, error));
    return folder_sync(run, error);
}

void run_id_refresh(const folder *run)
{
    struct stat status;
    file opened;
    uint64_t size_bytes = 0;
    ckptd_error ignored;
    if (folder_stat(run, NAME_RUN_ID, &status, &ignored) == CKPTD_OK && file_is_stale(&status) &&
        file_open(run, NAME_RUN_ID, &opened, &size_bytes, &ignored) == CKPTD_OK) {
        file_touch(&opened);
        file_close(&opened);
    }
}
