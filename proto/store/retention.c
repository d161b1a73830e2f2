#include "proto/store/retention.h"

/* Whether a checkpoint is good enough to be kept in another's place. Its chunks are not read. */
static bool seems_whole(const folder *checkpoint, catalog_item item, const retention_policy *policy)
{
    if (item.commit >= policy->damaged_from && item.commit <= policy->damaged_to) {
        return false;
    }
    manifest gathered;
    ckptd_error ignored;
    const bool whole = manifest_gather(checkpoint, &gathered, &ignored) == CKPTD_OK;
    manifest_free(&gathered);
    return whole;
}

ckptd_code retention_choose(const folder *run, const retention_policy *policy, uint64_t lineage,
                            uint64_t newest, catalog *doomed, ckptd_error *error)
{
    *doomed = (catalog){0};
    if (policy->keep_last == 0) {
        return CKPTD_OK;
    }
    catalog list;
    TRY(catalog_list(run, &list, error));
    uint64_t kept = 0;
    bool pushed = true;
    for (size_t i = list.count; pushed && list.count > policy->keep_last && i-- > 0;) {
        const catalog_item item = list.items[i];
        folder checkpoint;
        manifest parsed;
        if (item.commit > newest || item.is_link ||
            catalog_open(run, item, &checkpoint, &parsed, error) != CKPTD_OK) {
            continue;
        }
        if (parsed.meta.lineage == lineage && kept == policy->keep_last) {
            pushed = array_push(doomed, item);
        } else if (parsed.meta.lineage == lineage) {
            kept += seems_whole(&checkpoint, item, policy);
        }
        manifest_free(&parsed);
        folder_close(&checkpoint);
    }
    catalog_free(&list);
    if (!pushed) {
        catalog_free(doomed);
        return error_no_memory(error);
    }
    return CKPTD_OK;
}
