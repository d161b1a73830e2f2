#include "common/repo/removal.h"

#include <stdlib.h>
#include <string.h>

#include "common/repo/integrity/damage.h"
#include "common/repo/integrity/twins.h"
#include "common/repo/retention.h"
#include "common/repo/trash.h"
#include "common/util/hooks.h"

typedef struct remover {
    const namer *writer;
    const removal *asked;
    const label *link; /* the label that was asked for, if it is one */
    catalog_items chosen;
} remover;

/* Whether a link keeps it. `except` is the name of one that does not count, or NULL. */
static bool is_kept(const namer *writer, const catalog_item *item, const char *except, bool warns)
{
    const label *keeper =
        label_list_find_keeper(writer->run, &writer->list->links, item->name, except);
    if (keeper != NULL && warns) {
        hooks_warn(writer->hooks, "%s/%s is not removed, since the link %s points at it",
                   writer->run->path, item->name, keeper->name);
    }
    return keeper != NULL;
}

static bool is_asked(const remover *self, const catalog_item *item)
{
    const char *name = self->asked->label;
    if (name == NULL) {
        return item->step == self->asked->step;
    }
    const bool bears_name = !self->asked->displaced && strcmp(item->name, name) == 0;
    bool is_meant = bears_name;
    if (self->asked->displaced) {
        is_meant = item->naming == NAMING_DEFAULT && meta_has_name(&item->root.meta, name);
    } else if (self->link != NULL) {
        is_meant = self->asked->with_checkpoint && strcmp(self->link->target, item->name) == 0;
    }
    return is_meant && !is_kept(self->writer, item, self->link != NULL ? name : NULL, bears_name);
}

/* What stays, and what goes, of the checkpoints that have been looked at. */
typedef struct survivors {
    bool one_stays;
    bool healthy_stays;
    bool healthy_goes;
} survivors;

static ckptd_code weigh(remover *self, catalog_item *item, survivors *seen, ckptd_error *error)
{
    const bool is_healthy = item->root.totals.nan_tensors == 0;
    if (is_asked(self, item)) {
        seen->healthy_goes |= is_healthy;
        return array_push(&self->chosen, item) ? CKPTD_OK : error_no_memory(error);
    }
    if (seen->healthy_stays || (seen->one_stays && !is_healthy)) {
        return CKPTD_OK;
    }
    const ckptd_code code =
        retention_check_whole(self->writer->run, item, &self->asked->policy, error);
    if (catalog_failure_may_pass(code)) {
        return code;
    }
    seen->one_stays |= code == CKPTD_OK;
    seen->healthy_stays = code == CKPTD_OK && is_healthy;
    return CKPTD_OK;
}

static ckptd_code choose(remover *self, ckptd_error *error)
{
    const catalog *list = self->writer->list;
    survivors seen = {0};
    for (size_t i = list->count; i-- > 0;) {
        catalog_item *item = list->items[i];
        if (item->membership == CKPTD_MEMBER && catalog_failure_may_pass(item->status)) {
            return error_set(error, item->status, "%s", item->problem);
        }
        if (catalog_item_is_sound_member(item) && !item->is_link &&
            item->root.meta.lineage == self->asked->lineage) {
            TRY(weigh(self, item, &seen, error));
        }
    }
    if (self->chosen.count == 0 || (seen.healthy_goes ? seen.healthy_stays : seen.one_stays)) {
        return CKPTD_OK;
    }
    if (self->asked->displaced) {
        self->chosen.count = 0;
        return CKPTD_OK;
    }
    return error_set(error, CKPTD_ERR_INVALID, "%s/%s is the last %s of its lineage, so it stays",
                     self->writer->run->path, self->chosen.items[0]->name,
                     seen.one_stays ? "checkpoint without NaN" : "whole checkpoint");
}

/* Labels go first, and durably, so that none is ever left pointing at nothing. */
static ckptd_code remove_labels(const remover *self, ckptd_error *error)
{
    const namer *writer = self->writer;
    const label_list *links = &writer->list->links;
    for (size_t i = 0; i < links->count; i++) {
        const label *link = &links->items[i];
        bool goes = self->link != NULL && link == self->link;
        for (size_t k = 0; link->is_label && k < self->chosen.count; k++) {
            goes |= strcmp(link->target, self->chosen.items[k]->name) == 0;
        }
        if (goes) {
            TRY(label_remove(writer->run, writer->work_path, link->name, error));
        }
    }
    return folder_sync(writer->run, error);
}

/* An intent that power loss brought back would give a removed name again. */
static ckptd_code sync_epoch(const namer *writer, ckptd_error *error)
{
    folder epoch;
    TRY(folder_open_in(writer->run, writer->work_path, &epoch, error));
    const ckptd_code code = folder_sync(&epoch, error);
    folder_close(&epoch);
    return code;
}

static ckptd_code look_up(remover *self, ckptd_error *error)
{
    const namer *writer = self->writer;
    const char *name = self->asked->label;
    catalog_forget(writer->list, name);
    TRY(catalog_refresh(writer->run, writer->list, error));
    TRY(retention_add_inner_links(writer->run, writer->list, error));
    TRY(damage_mark(writer->run, writer->list, error));
    const label_list *links = &writer->list->links;
    for (size_t i = 0; name != NULL && !self->asked->displaced && i < links->count; i++) {
        if (links->items[i].is_label && strcmp(links->items[i].name, name) == 0) {
            self->link = &links->items[i];
        }
    }
    return CKPTD_OK;
}

static ckptd_code carry_out(remover *self, ckptd_error *error)
{
    const namer *writer = self->writer;
    TRY(look_up(self, error));
    TRY(choose(self, error));
    if (self->link != NULL || self->chosen.count > 0) {
        TRY(sync_epoch(writer, error));
    }
    TRY(remove_labels(self, error));
    if (self->chosen.count == 0) {
        return CKPTD_OK;
    }
    twins_keep_apart(writer->run, writer->list, self->asked->lineage, &self->chosen, writer->hooks);
    TRY(trash_put(writer->run, writer->work_path, &self->chosen, error));
    return folder_sync(writer->run, error);
}

static ckptd_code free_name(remover *self, ckptd_error *error)
{
    const namer *writer = self->writer;
    TRY(look_up(self, error));
    TRY(sync_epoch(writer, error));
    if (self->link != NULL) {
        return remove_labels(self, error);
    }
    catalog_item *item = catalog_find(writer->list, self->asked->label);
    if (item != NULL && catalog_failure_may_pass(item->status)) {
        return error_set(error, item->status, "%s", item->problem);
    }
    if (item == NULL || !catalog_item_is_sound_member(item) || item->is_link ||
        is_kept(writer, item, NULL, true)) {
        return CKPTD_OK;
    }
    return naming_displace(writer, item, error);
}

static bool has_unnamed(const catalog *list, uint64_t lineage)
{
    for (size_t i = 0; i < list->count; i++) {
        const catalog_item *item = list->items[i];
        if (item->naming == NAMING_DEFAULT && item->root.meta.lineage == lineage) {
            return true;
        }
    }
    return false;
}

/* A released folder leaves its name in one step. So the next release prunes whatever a crash left,
 * and needs no record of it. */
static ckptd_code release(remover *self, ckptd_error *error)
{
    const namer *writer = self->writer;
    const removal *asked = self->asked;
    catalog_items *expired = &self->chosen;
    if (!asked->displaced) {
        TRY(free_name(self, error));
    }
    TRY(catalog_refresh(writer->run, writer->list, error));
    if (!has_unnamed(writer->list, asked->lineage)) {
        return CKPTD_OK;
    }
    TRY(retention_choose(writer->run, writer->list, &asked->policy, asked->lineage, UINT64_MAX,
                         expired, error));
    size_t unnamed = 0;
    for (size_t i = 0; i < expired->count; i++) {
        if (expired->items[i]->naming == NAMING_DEFAULT) {
            expired->items[unnamed++] = expired->items[i];
        }
    }
    expired->count = unnamed;
    if (unnamed == 0) {
        return CKPTD_OK;
    }
    twins_keep_apart(writer->run, writer->list, asked->lineage, expired, writer->hooks);
    TRY(retention_prune(writer->run, writer->work_path, expired, error));
    return folder_sync(writer->run, error);
}

ckptd_code removal_apply(const namer *writer, const removal *asked, ckptd_error *error)
{
    remover self = {.writer = writer, .asked = asked};
    const ckptd_code code = asked->releases ? release(&self, error) : carry_out(&self, error);
    free((void *)self.chosen.items);
    writer->list->is_listed = false;
    return code;
}
