/* Turns the folder of a capture into a complete save, by writing the ranks' indexes. */
#ifndef CKPTD_DAEMON_PIPELINE_CAPTURE_INDEX_H
#define CKPTD_DAEMON_PIPELINE_CAPTURE_INDEX_H

#include <stdatomic.h>

#include "common/format/meta.h"
#include "common/fs/folder.h"

/* Another rank's index is empty, and only says that the rank has written all its files. Rank 0's
 * comes after those, and lists and syncs every file in the folder. An index that is there already
 * stays as it is. */
ckptd_code capture_index_write(const folder *capture, uint32_t rank, const save_meta *meta,
                               _Atomic uint64_t *heartbeats, ckptd_error *error);

#endif
