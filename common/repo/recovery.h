/* Settling what earlier jobs left in a run's pending folder. Recovery never prunes, and may itself
 * be killed at any point. */
#ifndef CKPTD_REPO_RECOVERY_H
#define CKPTD_REPO_RECOVERY_H

#include "common/repo/catalog.h"

/* For each epoch, oldest first: waits while its daemon makes progress, fences it, commits its
 * complete saves and deletes the rest. *highest is the highest epoch found, or 0. */
ckptd_code recovery_settle(const folder *run, catalog *list, const folder *pending,
                           uint64_t timeout_ms, const ckptd_hooks *hooks, uint64_t *highest,
                           ckptd_error *error);

/* Removes the folders of settled epochs, and what a killed ckptd_prune left. What it cannot remove
 * waits for the next time. */
void recovery_sweep(const folder *run, const folder *pending);

#endif
