/* Where the ranks of one save meet: a folder in the epoch, named after the step, into which each
 * writes its part. One rename decides the outcome. Rank 0's daemon renames the folder into the run,
 * or any rank's renames it to "<name>.failed", and the rest learn which from the directory. So it
 * needs no lock, no link and no flag of rename, and names may show up late. */
#ifndef CKPTD_REPO_RENDEZVOUS_H
#define CKPTD_REPO_RENDEZVOUS_H

#include "common/repo/commit.h"

typedef struct rendezvous {
    const folder *run;
    catalog *list;
    const folder *epoch;
    const char *epoch_path;
    const save_meta *meta;
    uint32_t rank;
    uint64_t timeout_ms;
    void (*on_waiting)(void *context); /* called on each poll of the directory */
    /* For a capture's rank 0, whose part comes last: writes that, once the others are there. */
    ckptd_code (*write_last_part)(void *context, const folder *save, ckptd_error *error);
    void *context;
} rendezvous;

/* Readies the folder for this rank's part. If the part is there from an earlier daemon, or the
 * outcome has been decided, it leaves `save` closed: go on to rendezvous_conclude. */
ckptd_code rendezvous_enter(const rendezvous *place, folder *save, ckptd_error *error);

/* With this rank's part written: waits for the outcome, which rank 0 brings about. It gives up
 * after the timeout without progress, or once it is plain that a rank will not come. */
ckptd_code rendezvous_conclude(const rendezvous *place, commit_result *result, ckptd_error *error);

/* Fails the save for all ranks, with `error` as the cause, unless it is decided already. Returns
 * the outcome, which may be success. */
ckptd_code rendezvous_fail(const rendezvous *place, commit_result *result, ckptd_error *error);

#endif
