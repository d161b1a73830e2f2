#include "client/lib/export/ranks.h"

#include <fnmatch.h>
#include <string.h>

#include "client/lib/export/models.h"
#include "common/codec/chunk.h"
#include "common/interop/key_path.h"
#include "common/reader/reader.h"
#include "common/util/hooks.h"
#include "common/util/size.h"

#define REMEDY "ckptd.load(path, rank=r) reads each rank's own"

static bool holds_the_same(const checkpoint_index *index, const stored_part *a,
                           const stored_part *b)
{
    bool is_same = a->size_bytes == b->size_bytes;
    for (size_t i = 0; is_same && i < size_div_up(a->size_bytes, CHUNK_BYTES); i++) {
        is_same = memcmp(&index->chunks.items[a->first_chunk + i].hash,
                         &index->chunks.items[b->first_chunk + i].hash, sizeof(hash128)) == 0;
    }
    return is_same;
}

/* A batch norm's statistics differ in any data-parallel job, and rank 0's are the usual choice. */
static bool disagrees(const checkpoint_index *index, const stored_tensor *ours,
                      const stored_part *part)
{
    const size_t exported =
        ours->entry.sharing == CKPTD_SHARDED ? part->read_instead : ours->last_part;
    return exported > 0 && models_is_tensor(&ours->entry) &&
           fnmatch("*[./]running_*", part->name, 0) != 0 &&
           !holds_the_same(index, &index->parts.items[exported - 1], part);
}

ckptd_code ranks_check(const ckptd_reader *reader, const char *key, const ckptd_hooks *hooks,
                       ckptd_error *error)
{
    const checkpoint_index *index = &reader->current.index;
    const char *differing = NULL;
    const char *elsewhere = NULL;
    for (size_t i = 0; reader->info.ranks > 1 && i < index->parts.count; i++) {
        const stored_part *part = &index->parts.items[i];
        const stored_tensor *ours = checkpoint_index_find(index, part->name);
        const bool is_below = key_below(key, part->name) != NULL;
        if (ours != NULL) {
            if (differing == NULL && is_below && disagrees(index, ours, part)) {
                differing = part->name;
            }
        } else if (is_below && key[0] != '\0') {
            return error_set(error, CKPTD_ERR_UNSUPPORTED,
                             "'%.500s' was saved by another rank and not by rank 0, so the export "
                             "would lack it; " REMEDY,
                             part->name);
        } else if (elsewhere == NULL && (is_below || fnmatch("*[./]weight", part->name, 0) == 0)) {
            elsewhere = part->name;
        }
    }
    if (differing != NULL) {
        hooks_warn(hooks,
                   "the ranks saved different values, first of '%s', and the export holds only "
                   "those of rank 0; " REMEDY,
                   differing);
    }
    if (elsewhere != NULL) {
        hooks_warn(hooks,
                   "other ranks saved tensors that rank 0 did not, such as '%s', and the export "
                   "lacks them; " REMEDY,
                   elsewhere);
    }
    return CKPTD_OK;
}
