/* Choosing checkpoints by PATH and --step, and describing one. */
#ifndef CKPTD_CLI_CHECKPOINT_SELECT_H
#define CKPTD_CLI_CHECKPOINT_SELECT_H

#include <cjson/cJSON.h>

#include "ckptd.h"
#include "client/cli/args/command.h"
#include "client/cli/ui/table.h"
#include "common/util/text.h"

/* The listing's checkpoints from `first` up to, but not including, `end`. */
typedef struct selection {
    ckptd_listing *listing;
    size_t first;
    size_t end;
} selection;

/* After success, the caller frees the listing. An absent step is CKPTD_ERR_NOT_FOUND. */
ckptd_code select_checkpoints(const arguments *args, selection *chosen, ckptd_error *error);

/* The last part of the folder's path. */
const char *checkpoint_name(const ckptd_info *info);

/* Of the checkpoints that a restore chooses from: the members, or in a run with none the copies. */
ckptd_membership select_resumable(const ckptd_listing *listing);

/* Adds a cell such as "member, latest" or "renamed, same as checkpoint-500". */
void checkpoint_add_role(table *rows, const ckptd_info *info);

/* "packs", "captured" or "file"; NULL if that cannot be read. */
const char *checkpoint_kind(const ckptd_info *info);

/* "-" for a lone file that was given none. */
short_text checkpoint_step(const ckptd_info *info);

/* "damaged" if that is proven, else "unreadable". */
const char *checkpoint_verdict(ckptd_code code);

/* In local time. */
short_text checkpoint_time(const ckptd_info *info);

/* Stored size over raw size, such as "0.83". */
short_text checkpoint_ratio(uint64_t stored_bytes, uint64_t raw_bytes);

/* Its path, commit, step and role; then the manifest's fields if `code` is CKPTD_OK, else the
 * error. */
cJSON *checkpoint_json(const ckptd_info *info, ckptd_code code, const char *problem);

#endif
