/* ckptd_export. */
#include "client/lib/export/export.h"
#include "client/lib/api/open_handles.h"
#include "client/lib/base/abi.h"

ckptd_code ckptd_export(const char *path, const char *out_directory,
                        const ckptd_export_options *options, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    ckptd_export_options chosen;
    TRY(abi_import(&chosen, sizeof chosen, options, "ckptd_export_options", error));
    TRY(export_check(out_directory, &chosen, error));
    if (path != NULL) {
        TRY(open_handles_await_saves(path, &chosen.hooks, error));
    }
    return export_run(path, out_directory, &chosen, error);
}
