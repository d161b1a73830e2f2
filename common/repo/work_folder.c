#include "common/repo/work_folder.h"

#include "common/repo/recovery.h"

static ckptd_code make_own(const folder *run, folder *opened, ckptd_error *error)
{
    folder pending;
    opened->fd = -1;
    TRY(folder_make_in(run, NAME_PENDING, &pending, NULL, error));
    const ckptd_code code = folder_make_in(&pending, NAME_PRUNED, opened, NULL, error);
    folder_close(&pending);
    return code;
}

/* The newest epoch's folder always stays, and is a trash already. */
static bool borrow_epoch(const folder *run, folder *opened, short_name *path)
{
    uint64_t highest = 0;
    ckptd_error ignored;
    if (recovery_find_highest(run, &highest, &ignored) != CKPTD_OK) {
        return false;
    }
    *path = name_epoch_path(highest, false);
    if (folder_open_in(run, path->text, opened, &ignored) == CKPTD_OK) {
        return true;
    }
    *path = name_epoch_path(highest, true);
    return folder_open_in(run, path->text, opened, &ignored) == CKPTD_OK;
}

ckptd_code work_folder_open(const folder *run, folder *opened, short_name *path, ckptd_error *error)
{
    *path = (short_name){NAME_PENDING "/" NAME_PRUNED};
    const ckptd_code code = make_own(run, opened, error);
    if (code != CKPTD_ERR_NO_SPACE) {
        return code;
    }
    if (borrow_epoch(run, opened, path)) {
        return CKPTD_OK;
    }
    return error_suffix(error, ". Make room by deleting an old checkpoint's folder with `rm -r`");
}
