#include "client/lib/replicas.h"

#include <inttypes.h>

#include "proto/base/buffer.h"
#include "proto/format/tensor.h"

enum { MAX_GROUPS = 256 };

typedef struct group {
    uint64_t id;
    uint32_t size;
    uint32_t own_place;
    uint64_t *loads; /* bytes, by place */
} group;

typedef struct groups {
    group items[MAX_GROUPS];
    size_t count;
    arena memory;
} groups;

static ckptd_code find_group(groups *all, const ckptd_tensor *tensor, group **found,
                             ckptd_error *error)
{
    size_t at = 0;
    while (at < all->count && all->items[at].id != tensor->replica_group) {
        at++;
    }
    if (at == MAX_GROUPS) {
        return error_set(error, CKPTD_ERR_LIMIT, "a rank may be in %d groups of replicas",
                         MAX_GROUPS);
    }
    *found = &all->items[at];
    if (at == all->count) {
        uint64_t *loads = arena_alloc(&all->memory, tensor->replicas * sizeof *loads);
        if (loads == NULL) {
            return error_no_memory(error);
        }
        for (uint32_t place = 0; place < tensor->replicas; place++) {
            loads[place] = 0;
        }
        all->items[all->count++] =
            (group){tensor->replica_group, tensor->replicas, tensor->replica, loads};
    }
    return (*found)->size == tensor->replicas && (*found)->own_place == tensor->replica
               ? CKPTD_OK
               : error_set(error, CKPTD_ERR_INVALID,
                           "another tensor of replica_group %" PRIu64
                           " has another replica or replicas",
                           tensor->replica_group);
}

static ckptd_code assign(groups *all, ckptd_tensor *tensor, uint32_t world_size, ckptd_error *error)
{
    if (tensor->replica >= tensor->replicas || tensor->replicas > world_size) {
        return error_set(error, CKPTD_ERR_INVALID, "it cannot be replica %u of %u in a world of %u",
                         tensor->replica, tensor->replicas, world_size);
    }
    group *own = NULL;
    TRY(find_group(all, tensor, &own, error));
    uint32_t writer = 0;
    for (uint32_t place = 1; place < own->size && own->loads[writer] > 0; place++) {
        writer = own->loads[place] < own->loads[writer] ? place : writer;
    }
    own->loads[writer] += tensor->size_bytes;
    tensor->replica = writer != own->own_place;
    return CKPTD_OK;
}

ckptd_code replicas_assign(ckptd_tensor *tensors, size_t count, uint32_t world_size,
                           ckptd_error *error)
{
    groups all;
    all.count = 0;
    all.memory = (arena){0};
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < count; i++) {
        if (tensors[i].alias_of == NULL && tensor_is_replica(&tensors[i]) &&
            assign(&all, &tensors[i], world_size, error) != CKPTD_OK) {
            code = error_prefix(error, "tensor '%s'", tensors[i].name);
        }
    }
    arena_free(&all.memory);
    return code;
}
