#include "common/tensor/tensor_set.h"

#include <string.h>

#include "common/tensor/name_map.h"
#include "common/tensor/tensor.h"
#include "common/tensor/tiling.h"

static ckptd_code check_view(const ckptd_tensor *view, const ckptd_tensor *target,
                             ckptd_error *error)
{
    uint64_t size_bytes = 0;
    bool whole = false;
    if (tensor_measure(view, &size_bytes, &whole, error) != CKPTD_OK) {
        return error_prefix(error, "the view '%s'", view->name);
    }
    if (view->dtype != target->dtype || target->axis_order != NULL ||
        !tensor_view_fits(view->view, view->shape, view->ndim,
                          tensor_elements(target->shape, target->ndim))) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "the view '%s' is empty, or does not lie in '%s' with its dtype",
                         view->name, target->name);
    }
    return CKPTD_OK;
}

static ckptd_code check_aliases(const ckptd_tensor *tensors, size_t count, const name_map *names,
                                ckptd_error *error)
{
    for (size_t i = 0; i < count; i++) {
        if (tensors[i].alias_of == NULL) {
            continue;
        }
        const size_t target = name_map_find(names, tensors[i].alias_of);
        if (target == NAME_MAP_ABSENT || tensors[target].alias_of != NULL) {
            return error_set(error, CKPTD_ERR_INVALID, "'%s' is an alias of '%.4096s', which %s",
                             tensors[i].name, tensors[i].alias_of,
                             target == NAME_MAP_ABSENT ? "is not in the save"
                                                       : "is an alias itself");
        }
        if (tensor_is_view(&tensors[i])) {
            TRY(check_view(&tensors[i], &tensors[target], error));
        }
    }
    return CKPTD_OK;
}

static ckptd_code check_same_name(const ckptd_tensor *first, const ckptd_tensor *other,
                                  ckptd_error *error)
{
    if (first->alias_of != NULL || other->alias_of != NULL || first->part == CKPTD_WHOLE ||
        other->part == CKPTD_WHOLE) {
        return error_set(error, CKPTD_ERR_INVALID, "duplicate name: two tensors are called '%s'",
                         first->name);
    }
    if (first->dtype != other->dtype || first->ndim != other->ndim ||
        (first->ndim > 0 &&
         memcmp(first->shape, other->shape, first->ndim * sizeof *first->shape) != 0)) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "tensor '%s' is %s in one shard and %s in another", first->name,
                         tensor_describe(first->dtype, first->ndim, first->shape).text,
                         tensor_describe(other->dtype, other->ndim, other->shape).text);
    }
    return CKPTD_OK;
}

/* What several ranks save is checked in the same way by the commit. */
static ckptd_code check_sole_cover(const ckptd_tensor *tensors, const name_map *names, size_t first,
                                   ckptd_error *error)
{
    tiling sum = tiling_begin(&tensors[first]);
    for (size_t at = first; at != NAME_MAP_ABSENT; at = name_map_next(names, at)) {
        TRY(tiling_add(&sum, &tensors[at], error));
    }
    if (tiling_finish(&sum, tensors[first].name, error) != CKPTD_OK) {
        return error_suffix(error, ", and there is no other rank to fill it");
    }
    return CKPTD_OK;
}

static ckptd_code check_shards(const ckptd_tensor *tensors, size_t count, uint32_t ranks,
                               const name_map *names, ckptd_error *error)
{
    for (size_t i = 0; i < count; i++) {
        if (name_map_next(names, i) != NAME_MAP_ABSENT) {
            TRY(check_same_name(&tensors[i], &tensors[name_map_next(names, i)], error));
        }
    }
    for (size_t i = 0; ranks == 1 && i < count; i++) {
        if (tensors[i].alias_of == NULL && tensors[i].part != CKPTD_WHOLE &&
            name_map_find(names, tensors[i].name) == i &&
            check_sole_cover(tensors, names, i, error) != CKPTD_OK) {
            error->code = CKPTD_ERR_INVALID;
            return CKPTD_ERR_INVALID;
        }
    }
    return CKPTD_OK;
}

static ckptd_code check_saved(const ckptd_tensor *tensor, uint32_t ranks, ckptd_error *error)
{
    if (tensor->alias_of != NULL) {
        return tensor_check_name(tensor->name, error);
    }
    TRY(tensor_check(tensor, error));
    if (ranks == 1 && tensor_is_replica(tensor)) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "tensor '%s': it has replicas, and there is no other rank to hold one",
                         tensor->name);
    }
    return CKPTD_OK;
}

ckptd_code tensor_set_check(const ckptd_tensor *tensors, size_t count, uint32_t ranks,
                            size_t *further_shards, ckptd_error *error)
{
    *further_shards = 0;
    if (count == 0) {
        return CKPTD_OK;
    }
    for (size_t i = 0; i < count; i++) {
        TRY(check_saved(&tensors[i], ranks, error));
    }
    name_map names;
    TRY(name_map_build_repeating(&names, &tensors->name, sizeof *tensors, count, error));
    *further_shards = names.repeats;
    ckptd_code code = check_shards(tensors, count, ranks, &names, error);
    if (code == CKPTD_OK) {
        code = check_aliases(tensors, count, &names, error);
    }
    name_map_free(&names);
    return code;
}
