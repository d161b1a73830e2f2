#include "daemon/pipeline/pack_sources.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/repo/retention.h"
#include "common/store/posix.h"
#include "daemon/pipeline/spare_packs.h"

/* A job that removes checkpoints itself may go from this many to one. */
enum { FEW_CHECKPOINTS = 3 };

static bool may_be_searched(const catalog_item *item)
{
    return catalog_item_is_sound_member(item) && !item->is_link && item->duplicate_of == NULL;
}

static void add_searched(pack_sources *self, catalog_item *item)
{
    for (size_t i = 0; i < self->searched_count; i++) {
        if (self->searched[i].item == item) {
            return;
        }
    }
    self->searched[self->searched_count++] = (searched_checkpoint){.item = item, .opened.fd = -1};
}

/* One that cannot be read is left without an item. */
static bool read_searched(const pack_sources *self, searched_checkpoint *each)
{
    ckptd_error ignored;
    if (each->item != NULL && each->opened.fd < 0 &&
        (catalog_item_open(self->run, each->item, &each->opened, &ignored) != CKPTD_OK ||
         file_list_add_rank(&each->files, posix_store(&each->opened), &each->item->root, self->rank,
                            &ignored) != CKPTD_OK)) {
        each->item = NULL;
    }
    return each->item != NULL;
}

/* Only rank 0 knows the policy and the lineage. The others go by the job's last save, and until
 * there is one, expect all to stay. */
static save_meta as_committed(const save_meta *own, uint32_t rank, const save_meta *base)
{
    save_meta next = *own;
    if (rank != 0) {
        next.lineage = base->lineage;
        next.retention = base->epoch == own->epoch ? base->retention : (retention_policy){0};
    }
    return next;
}

/* A job that keeps its best and its last by itself has removed the save before the base, and will
 * remove the base next. A wrong guess only leaves more to twins_keep_apart. */
static catalog_item *guess_survivor(const catalog *list, catalog_item *base)
{
    for (size_t i = list->count; i-- > 0;) {
        catalog_item *item = list->items[i];
        if (item->commit < base->commit && may_be_searched(item)) {
            const bool is_kept_apart = item->commit + 1 < base->commit && !item->is_damaged &&
                                       item->root.meta.lineage == base->root.meta.lineage;
            return is_kept_apart ? item : base;
        }
    }
    return base;
}

static ckptd_code choose_witness(pack_sources *self, const save_meta *meta, catalog_item *base,
                                 ckptd_error *error)
{
    const retention_policy *policy = &meta->retention;
    if (base->root.meta.lineage != meta->lineage) {
        self->witness = base; /* no policy prunes another lineage */
    } else {
        TRY(retention_foresee(self->run, self->list, meta, &self->witness, error));
    }
    if (self->witness == base && !meta_policy_prunes(policy) &&
        base->root.meta.lineage == meta->lineage) {
        self->witness = guess_survivor(self->list, base);
    }
    if (self->witness == NULL && (policy->keep_every > 0 || policy->keep_best > 0)) {
        self->witness = base; /* two will soon be kept, so it makes the second copy at the start */
    }
    if (self->witness == NULL) {
        return CKPTD_OK;
    }
    add_searched(self, self->witness);
    if (!read_searched(self, &self->searched[0])) {
        self->witness = base;
    }
    return CKPTD_OK;
}

ckptd_code pack_sources_open(pack_sources *self, const folder *run, catalog *list,
                             const folder *epoch, uint32_t rank, const save_meta *meta,
                             catalog_item *base, ckptd_error *error)
{
    *self = (pack_sources){.run = run, .list = list, .rank = rank, .spares.fd = -1};
    TRY(damage_review(run, list, &self->damage, error));
    const save_meta next = as_committed(meta, rank, &base->root.meta);
    TRY(choose_witness(self, &next, base, error));
    add_searched(self, base);
    size_t members = 0;
    for (size_t i = list->count; self->searched_count < COUNT_OF(self->searched) && i-- > 0;) {
        if (may_be_searched(list->items[i])) {
            add_searched(self, list->items[i]);
        }
    }
    for (size_t i = list->count; members <= FEW_CHECKPOINTS && i-- > 0;) {
        members +=
            may_be_searched(list->items[i]) && list->items[i]->root.meta.lineage == next.lineage;
    }
    self->needs_spares = next.retention.keep_last < 2 && members <= FEW_CHECKPOINTS;
    spare_packs_open(epoch, rank, &self->spares);
    return CKPTD_OK;
}

/* A file that a checkpoint lacks is added all the same, so that reading it back finds the loss. */
static void add_copy(const pack_sources *self, pack_copies *found, pack_source source)
{
    struct stat status;
    ckptd_error ignored;
    if (folder_stat(source.home, source.name.text, &status, &ignored) == CKPTD_OK) {
        source.inode = status.st_ino;
    } else if (source.item == NULL) {
        return;
    }
    const bool may_be_recorded =
        source.inode != 0 || (source.item != NULL && source.item->is_damaged);
    if (may_be_recorded && damage_hits_inode(&self->damage, source.inode)) {
        found->has_lost_one = true;
    } else if (found->count == 0 || found->items[0].inode != source.inode) {
        found->items[found->count++] = source;
    }
}

static bool is_enough(const pack_copies *found)
{
    if (found->count != 1) {
        return found->count > 1;
    }
    return !found->items[0].is_witnessed && !found->has_lost_one;
}

pack_copies pack_sources_find(pack_sources *self, const file_record *pack)
{
    pack_copies found = {0};
    for (size_t i = 0; !is_enough(&found) && i < self->searched_count; i++) {
        searched_checkpoint *each = &self->searched[i];
        const listed_file *listed = read_searched(self, each)
                                        ? file_list_find_record(&each->files, self->rank, pack)
                                        : NULL;
        if (listed != NULL && listed->kind == FILE_KIND_PACK) {
            pack_source source = {&each->opened, each->item,
                                  .is_witnessed = each->item == self->witness};
            snprintf(source.name.text, sizeof source.name.text, "%s", listed->name);
            add_copy(self, &found, source);
        }
    }
    if (!is_enough(&found) && self->spares.fd >= 0) {
        add_copy(self, &found, (pack_source){&self->spares, .name = spare_packs_name(pack)});
    }
    return found;
}

void pack_sources_close(pack_sources *self)
{
    for (size_t i = 0; i < self->searched_count; i++) {
        folder_close(&self->searched[i].opened);
        file_list_free(&self->searched[i].files);
    }
    folder_close(&self->spares);
    free(self->damage.items);
}
