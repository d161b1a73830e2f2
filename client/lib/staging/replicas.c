#include "client/lib/staging/replicas.h"

#include <inttypes.h>

#include "common/tensor/tensor.h"

enum { MAX_GROUPS = 256 };

/* The first tensor of each. */
typedef struct replica_groups {
    const ckptd_tensor *items[MAX_GROUPS];
    size_t count;
} replica_groups;

static ckptd_code check_replica(replica_groups *all, const ckptd_tensor *tensor,
                                uint32_t world_size, ckptd_error *error)
{
    if (tensor->replica >= tensor->replicas || tensor->replicas > world_size) {
        return error_set(error, CKPTD_ERR_INVALID, "it cannot be replica %u of %u in a world of %u",
                         tensor->replica, tensor->replicas, world_size);
    }
    size_t at = 0;
    while (at < all->count && all->items[at]->replica_group != tensor->replica_group) {
        at++;
    }
    if (at == MAX_GROUPS) {
        return error_set(error, CKPTD_ERR_LIMIT, "a rank may be in %d groups of replicas",
                         MAX_GROUPS);
    }
    if (at == all->count) {
        all->items[all->count++] = tensor;
    }
    if (all->items[at]->replicas != tensor->replicas ||
        all->items[at]->replica != tensor->replica) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "another tensor of replica_group %" PRIu64
                         " has another replica or replicas",
                         tensor->replica_group);
    }
    return CKPTD_OK;
}

ckptd_code replicas_check(const ckptd_tensor *tensors, size_t count, uint32_t world_size,
                          ckptd_error *error)
{
    replica_groups all = {.count = 0};
    for (size_t i = 0; i < count; i++) {
        if (tensors[i].alias_of == NULL && tensor_is_replica(&tensors[i]) &&
            check_replica(&all, &tensors[i], world_size, error) != CKPTD_OK) {
            return error_prefix(error, "tensor '%s'", tensors[i].name);
        }
    }
    return CKPTD_OK;
}
