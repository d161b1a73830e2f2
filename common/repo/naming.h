/* Giving a committed checkpoint its name, its labels and its second name. */
#ifndef CKPTD_REPO_NAMING_H
#define CKPTD_REPO_NAMING_H

#include "common/repo/catalog.h"

#define NAME_MOVING "moving" /* the draft of tree_move */

/* Who changes the names in a run. All of it is borrowed. */
typedef struct namer {
    const folder *run;
    catalog *list;
    const char *work_path;    /* a folder two levels down in the run: for a job, its epoch */
    const ckptd_hooks *hooks; /* for warnings, and for progress while a folder is copied */
} namer;

/* Before a commit that leaves names to give: records that durably in the epoch. */
ckptd_code naming_intend(const folder *epoch, uint64_t sequence, ckptd_error *error);

/* Whether an epoch's child of that name is such a record. */
bool naming_is_intent(const char *name);

/* Gives the names that the epoch's save of that sequence still lacks, durably. It does nothing if
 * there is no intent, and only drops the intent of a save that was not committed. */
ckptd_code naming_finish(const namer *self, uint64_t epoch, uint64_t sequence, ckptd_error *error);

/* For recovery: the same for every intent in the epoch. A failure that will not pass is a warning.
 */
ckptd_code naming_finish_all(const namer *self, uint64_t epoch, ckptd_error *error);

/* Takes a sound member's name from it, durably. It moves to its default name with its labels, or
 * into the trash if its save has another whole folder. */
ckptd_code naming_displace(const namer *self, catalog_item *holder, ckptd_error *error);

/* Whether any save in the run has an intent. This reads no manifest. */
bool naming_is_under_way(const folder *run);

/* The member that `name`, a name or a label, leads to once the intents are finished. NULL if they
 * do not concern it. */
const catalog_item *naming_find_heir(const folder *run, const catalog *list, const char *name);

#endif
