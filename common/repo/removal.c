#include "common/repo/removal.h"

#include <string.h>

#include "common/repo/label.h"
#include "common/repo/retention.h"
#include "common/repo/trash.h"

typedef struct remover {
    const folder *run;
    const removal *asked;
    label_list labels;
    catalog all;
    catalog chosen;
} remover;

static bool is_asked_label(const remover *self, const label *link)
{
    return self->asked->label != NULL && strcmp(link->name, self->asked->label) == 0;
}

static bool is_asked_checkpoint(const remover *self, catalog_item item)
{
    if (self->asked->label == NULL) {
        return item.step == self->asked->step;
    }
    size_t own = 0;
    size_t others = 0;
    for (size_t i = 0; i < self->labels.count; i++) {
        if (label_points_at(&self->labels.items[i], item)) {
            ++*(is_asked_label(self, &self->labels.items[i]) ? &own : &others);
        }
    }
    return self->asked->with_checkpoint && own > 0 && others == 0;
}

static ckptd_code is_in_lineage(const remover *self, catalog_item item, bool *is_in,
                                bool *is_healthy, ckptd_error *error)
{
    manifest parsed;
    *is_in = false;
    if (item.is_link) {
        return CKPTD_OK;
    }
    const ckptd_code code = catalog_open(self->run, item, NULL, &parsed, error);
    if (code != CKPTD_OK) {
        return catalog_failure_may_pass(code) ? code : CKPTD_OK;
    }
    *is_in = parsed.meta.lineage == self->asked->lineage;
    *is_healthy = parsed.totals.nan_tensors == 0;
    manifest_free(&parsed);
    return CKPTD_OK;
}

static ckptd_code choose(remover *self, ckptd_error *error)
{
    bool one_stays = false;
    bool healthy_stays = false;
    bool healthy_goes = false;
    for (size_t i = self->all.count; i-- > 0;) {
        const catalog_item item = self->all.items[i];
        const bool asked = is_asked_checkpoint(self, item);
        bool is_in = false;
        bool is_healthy = false;
        if (asked || !healthy_stays) {
            TRY(is_in_lineage(self, item, &is_in, &is_healthy, error));
        }
        if (is_in && asked) {
            healthy_goes |= is_healthy;
            if (!array_push(&self->chosen, item)) {
                return error_no_memory(error);
            }
        } else if (is_in && (is_healthy || !one_stays)) {
            const ckptd_code code =
                retention_check_whole(self->run, item, &self->asked->policy, error);
            if (catalog_failure_may_pass(code)) {
                return code;
            }
            one_stays |= code == CKPTD_OK;
            healthy_stays = code == CKPTD_OK && is_healthy;
        }
    }
    if (self->chosen.count == 0 || (healthy_goes ? healthy_stays : one_stays)) {
        return CKPTD_OK;
    }
    return error_set(error, CKPTD_ERR_INVALID, "%s/%s is the last %s of its lineage, so it stays",
                     self->run->path, catalog_name(self->chosen.items[0]).text,
                     one_stays ? "checkpoint without NaN" : "whole checkpoint");
}

/* Labels go first, and durably, so that none is ever left pointing at nothing. */
static ckptd_code carry_out(remover *self, const char *epoch_path, ckptd_error *error)
{
    TRY(label_list_read(self->run, &self->labels, error));
    TRY(catalog_list(self->run, &self->all, error));
    TRY(choose(self, error));
    for (size_t i = 0; i < self->labels.count; i++) {
        const label *link = &self->labels.items[i];
        bool goes = is_asked_label(self, link);
        for (size_t k = 0; k < self->chosen.count; k++) {
            goes |= label_points_at(link, self->chosen.items[k]);
        }
        if (goes) {
            TRY(label_remove(self->run, epoch_path, link->name, error));
        }
    }
    TRY(folder_sync(self->run, error));
    TRY(trash_put(self->run, epoch_path, &self->chosen, error));
    if (self->chosen.count == 0) {
        return CKPTD_OK;
    }
    return folder_sync(self->run, error);
}

ckptd_code removal_apply(const folder *run, const char *epoch_path, const removal *asked,
                         ckptd_error *error)
{
    remover self = {.run = run, .asked = asked};
    const ckptd_code code = carry_out(&self, epoch_path, error);
    catalog_free(&self.chosen);
    catalog_free(&self.all);
    label_list_free(&self.labels);
    return code;
}
