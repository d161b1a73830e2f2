/* A run's id: what tells its own checkpoints from those that were copied in. */
#ifndef CKPTD_REPO_RUN_ID_H
#define CKPTD_REPO_RUN_ID_H

#include "common/fs/folder.h"
#include "common/util/token.h"

/* Zeroed, the run has none yet. */
typedef struct run_id {
    token id;
    bool adopts_format_1; /* checkpoints that name no run count as this one's */
} run_id;

static inline bool run_id_is_set(const run_id *known)
{
    return known->id.text[0] != '\0';
}

/* If the file is missing or damaged, *known stays as it is and *is_stored is false. */
ckptd_code run_id_read(const folder *run, run_id *known, bool *is_stored, ckptd_error *error);

/* Stores it durably. The draft is made in `drafts`, which lies at `drafts_path` in the run. */
ckptd_code run_id_write(const folder *run, const folder *drafts, const char *drafts_path,
                        const run_id *known, ckptd_error *error);

/* Keeps the file young, for filesystems that purge by age. */
void run_id_refresh(const folder *run);

#endif
