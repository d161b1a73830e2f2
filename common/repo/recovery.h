/* Settling what earlier jobs left in a run's pending folder. Recovery never prunes, and may itself
 * be killed at any point. */
#ifndef CKPTD_REPO_RECOVERY_H
#define CKPTD_REPO_RECOVERY_H

#include "common/repo/catalog.h"

/* For opening a run. It waits for each epoch while its daemon makes progress, and commits its
 * complete saves. One whose trainer is proven dead is fenced, and the rest of its saves deleted.
 * *standing counts the others. */
ckptd_code recovery_settle(const folder *run, catalog *list, const folder *pending,
                           uint64_t timeout_ms, const ckptd_hooks *hooks, uint64_t *standing,
                           ckptd_error *error);

/* For rank 0's daemon, before it first changes the run: fences and settles the epochs below `own`
 * that still stand, dead or alive. */
ckptd_code recovery_take_over(const folder *run, catalog *list, uint64_t own,
                              const ckptd_hooks *hooks, ckptd_error *error);

/* The highest epoch that has a folder, fenced or not; 0 if none has. */
ckptd_code recovery_find_highest(const folder *run, uint64_t *highest, ckptd_error *error);

/* Removes the folders of the settled epochs below `own`, and what a killed ckptd_prune left. What
 * it cannot remove waits for the next time. */
void recovery_sweep(const folder *run, const folder *pending, uint64_t own);

#endif
