/* A job that keeps one checkpoint at times, and two at others, would write the second copy of an
 * unchanged pack again and again. So a rank holds a hard link to that copy in its epoch's folder
 * until its next save. No checkpoint relies on a spare: it is not synced, and failures are ignored.
 */
#ifndef CKPTD_DAEMON_PIPELINE_SPARE_PACKS_H
#define CKPTD_DAEMON_PIPELINE_SPARE_PACKS_H

#include "common/format/checksum.h"
#include "common/format/names.h"
#include "common/fs/folder.h"

/* It is left closed if the rank has none. */
void spare_packs_open(const folder *epoch, uint32_t rank, folder *spares);

short_name spare_packs_name(const file_record *pack);

void spare_packs_add(const folder *epoch, uint32_t rank, const folder *from, const char *name,
                     const file_record *pack);

void spare_packs_drop(const folder *epoch, uint32_t rank);

#endif
