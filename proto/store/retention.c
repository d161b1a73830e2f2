#include "proto/store/retention.h"

ckptd_code retention_choose(const folder *run, const retention_policy *policy, uint64_t lineage,
                            uint64_t newest, catalog *doomed, ckptd_error *error)
{
    *doomed = (catalog){0};
    if (policy->keep_last == 0) {
        return CKPTD_OK;
    }
    catalog list;
    TRY(catalog_list(run, &list, error));
    uint64_t seen = 0;
    bool pushed = true;
    for (size_t i = list.count; pushed && i-- > 0;) {
        manifest parsed;
        if (list.items[i].commit > newest ||
            catalog_open(run, list.items[i], NULL, &parsed, error) != CKPTD_OK) {
            continue;
        }
        if (parsed.meta.lineage == lineage && ++seen > policy->keep_last) {
            pushed = array_push(doomed, list.items[i]);
        }
        manifest_free(&parsed);
    }
    catalog_free(&list);
    if (!pushed) {
        catalog_free(doomed);
        return error_no_memory(error);
    }
    return CKPTD_OK;
}
