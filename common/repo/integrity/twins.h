/* Checkpoints share an unchanged pack through hard links, and so would share its loss. A twin is a
 * separate file with the same bytes. Either can take the other's place in a checkpoint at any
 * moment, even beside a reader, since that changes no byte of the checkpoint. */
#ifndef CKPTD_REPO_INTEGRITY_TWINS_H
#define CKPTD_REPO_INTEGRITY_TWINS_H

#include "common/format/file_list.h"
#include "common/fs/file.h"
#include "common/repo/catalog.h"

/* The name that the checkpoint `item` has for the regular file `status`; false if it has none.
 * `hint` is its name in another checkpoint. */
bool twins_find_link(const folder *run, const catalog_item *item, const struct stat *status,
                     const char *hint, entry_name *name);

/* Writes the bytes of a file to `copy`, and syncs and closes that. It fails with CKPTD_ERR_DAMAGED
 * if they are not those of `record`. `pace`, which may be NULL, is called before each write. */
ckptd_code twins_copy(const folder *from, const char *name, const file_record *record, file *copy,
                      void (*pace)(void *context, size_t size_bytes), void *context,
                      ckptd_error *error);

/* These two give `to` the file `new_name`, durably and in one step, in place of any that it has.
 * `to` is the open folder of `holder`. The first makes a copy, checked against `record`. The second
 * makes a hard link. */
ckptd_code twins_put_copy(const folder *from, const char *name, const file_record *record,
                          const catalog_item *holder, const folder *to, const char *new_name,
                          ckptd_error *error);
ckptd_code twins_put_link(const folder *from, const char *name, const catalog_item *holder,
                          const folder *to, const char *new_name, ckptd_error *error);

/* Call it before the checkpoints `leaving` are removed. If two or more of the lineage's undamaged
 * members stay and all share a file, the newest gets a twin of it: that of one which leaves, or
 * else a fresh copy. It usually costs one look at each file of the newest two. A failure is only
 * a warning. Call damage_mark first, or retention_choose, which does. */
void twins_keep_apart(const folder *run, const catalog *list, uint64_t lineage,
                      const catalog_items *leaving, const ckptd_hooks *hooks);

#endif
