#include "common/format/coverage.h"

#include <stdlib.h>
#include <string.h>

#include "common/format/index.h"
#include "common/tensor/tensor.h"

static hash128 hash_layout(const ckptd_tensor *tensor)
{
    uint64_t numbers[1 + CKPTD_MAX_DIMS];
    numbers[0] = tensor->dtype;
    char *end = mempcpy(numbers + 1, tensor->shape, tensor->ndim * sizeof *numbers);
    return hash_bytes(numbers, (size_t)(end - (char *)numbers));
}

static uint32_t *find_cell(const coverage *all, hash128 key)
{
    for (size_t at = key.low;; at++) {
        uint32_t *cell = &all->cells[at & (all->cell_count - 1)];
        if (*cell == 0 || hash_equal(all->tallies.items[*cell - 1].key, key)) {
            return cell;
        }
    }
}

static bool make_room(coverage *all)
{
    if (2 * all->tallies.count < all->cell_count) {
        return true;
    }
    const size_t count = size_max(2 * all->cell_count, 64);
    uint32_t *cells = calloc(count, sizeof *cells);
    if (cells == NULL) {
        return false;
    }
    free(all->cells);
    all->cells = cells;
    all->cell_count = count;
    for (size_t i = 0; i < all->tallies.count; i++) {
        *find_cell(all, all->tallies.items[i].key) = (uint32_t)i + 1;
    }
    return true;
}

/* `scope` is a replica's group, or one of these, which are no group's number. */
#define SCOPE_TENSORS UINT64_MAX
#define SCOPE_ALIASES (UINT64_MAX - 1)
#define SCOPE_SHARDS (UINT64_MAX - 2)

static hash128 key_of(const char *name, uint64_t scope)
{
    const hash128 of_name = hash_bytes(name, strlen(name));
    const uint64_t identity[] = {of_name.high, of_name.low, scope};
    return hash_bytes(identity, sizeof identity);
}

static hash128 key_of_part(const ckptd_tensor *tensor, uint64_t scope)
{
    const hash128 of_name = key_of(tensor->name, scope);
    const size_t part_bytes = tensor_part_dims(tensor) * sizeof(uint64_t);
    uint64_t identity[3 + 2 * CKPTD_MAX_DIMS] = {of_name.high, of_name.low, tensor->part};
    char *end = mempcpy(identity + 3, tensor->part_offset, part_bytes);
    end = mempcpy(end, tensor->part_extent, part_bytes);
    return hash_bytes(identity, (size_t)(end - (char *)identity));
}

/* A line's meeting with a tally. */
typedef struct visit {
    size_t position;
    bool is_first;
    bool is_same_rank; /* as the line before it in that tally */
} visit;

/* Finds the tally with the key of `fresh`, or else adds that. */
static ckptd_code find_or_start(coverage *all, uint32_t rank, tally fresh, visit *found,
                                ckptd_error *error)
{
    if (!make_room(all)) {
        return error_no_memory(error);
    }
    uint32_t *cell = find_cell(all, fresh.key);
    found->is_first = *cell == 0;
    if (found->is_first) {
        fresh.first_rank = rank;
        fresh.name = arena_strdup(&all->names, fresh.name);
        if (fresh.name == NULL || !array_push(&all->tallies, fresh)) {
            return error_no_memory(error);
        }
        *cell = (uint32_t)all->tallies.count;
    }
    found->position = *cell - 1;
    tally *sum = &all->tallies.items[found->position];
    found->is_same_rank = !found->is_first && sum->last_rank == rank;
    sum->last_rank = rank;
    return CKPTD_OK;
}

/* The same, and checks that the tensor is like those before it. */
static ckptd_code join(coverage *all, uint32_t rank, const ckptd_tensor *tensor, tally fresh,
                       visit *found, ckptd_error *error)
{
    fresh.name = tensor->name;
    fresh.layout = hash_layout(tensor);
    TRY(find_or_start(all, rank, fresh, found, error));
    const tally *first = &all->tallies.items[found->position];
    if (!hash_equal(first->layout, fresh.layout)) {
        return error_set(error, CKPTD_ERR_MISMATCH,
                         "tensor '%s' is %s on rank %u, and has another dtype or shape on rank %u",
                         tensor->name,
                         tensor_describe(tensor->dtype, tensor->ndim, tensor->shape).text, rank,
                         first->first_rank);
    }
    return CKPTD_OK;
}

static ckptd_code add_alias(coverage *all, uint32_t rank, const ckptd_tensor *alias,
                            ckptd_error *error)
{
    const tally fresh = {.key = key_of(alias->name, SCOPE_ALIASES),
                         .name = alias->name,
                         .of = TALLY_ALIAS,
                         .layout = key_of(alias->alias_of, SCOPE_TENSORS),
                         .other_target = {0}};
    visit found;
    TRY(find_or_start(all, rank, fresh, &found, error));
    tally *first = &all->tallies.items[found.position];
    if (!hash_equal(first->layout, fresh.layout)) {
        first->other_target = fresh.layout;
    }
    return CKPTD_OK;
}

static ckptd_code add_replica(coverage *all, uint32_t rank, const ckptd_tensor *tensor,
                              visit *group, ckptd_error *error)
{
    const tally fresh = {
        .key = key_of_part(tensor, tensor->replica_group), .of = TALLY_REPLICAS, .replicas = {0}};
    TRY(join(all, rank, tensor, fresh, group, error));
    /* A rank may list the same empty shard more than once. */
    if (!tensor_is_copy(tensor) && !(group->is_same_rank && tensor->size_bytes == 0)) {
        all->tallies.items[group->position].replicas.writers++;
    }
    return CKPTD_OK;
}

/* Counts one more occurrence of the shard, which gives it its set. */
static ckptd_code count_occurrence(coverage *all, const ckptd_tensor *tensor, const visit *found,
                                   coverage_place *place, ckptd_error *error)
{
    tally *shard = &all->tallies.items[place->shard];
    tally *sum = &all->tallies.items[place->shared];
    place->set = shard->shard.occurrences++;
    if (shard->shard.is_empty) {
        return CKPTD_OK;
    }
    if (found->is_same_rank) {
        return error_set(error, CKPTD_ERR_MISMATCH,
                         "the shards of tensor '%s' overlap: rank %u has the same one twice",
                         tensor->name, shard->last_rank);
    }
    if (place->set == 1 && sum->tensor.sets == 1) {
        sum->tensor.set_distance = shard->last_rank - shard->first_rank;
    }
    sum->tensor.sets = (uint32_t)size_max(sum->tensor.sets, shard->shard.occurrences);
    return place->set == 0 ? tiling_add(&sum->tensor.first_set, tensor, error) : CKPTD_OK;
}

/* The viewer belongs to the set of its first shard that is not empty. */
static void note_viewers_shard(coverage *all, const coverage_place *place)
{
    tally *tallies = all->tallies.items;
    size_t *noted = &tallies[place->shared].tensor.viewers_shard;
    tallies[place->shard].shard.viewers_set = place->set + 1;
    if (*noted == 0 || tallies[*noted - 1].shard.is_empty) {
        *noted = place->shard + 1;
    }
}

/* `group` is NULL unless the shard is a replica. */
static ckptd_code add_to_set(coverage *all, uint32_t rank, const ckptd_tensor *tensor,
                             const visit *group, coverage_place *place, ckptd_error *error)
{
    const tally fresh = {.key = key_of_part(tensor, SCOPE_SHARDS),
                         .name = "",
                         .of = TALLY_SHARD,
                         .shard = {.tensor = place->shared, .is_empty = tensor->size_bytes == 0}};
    visit found;
    TRY(find_or_start(all, rank, fresh, &found, error));
    place->shard = found.position;
    if (group == NULL || group->is_first) {
        TRY(count_occurrence(all, tensor, &found, place, error));
    } else {
        place->set = all->tallies.items[group->position].replicas.set;
    }
    if (group != NULL) {
        all->tallies.items[group->position].replicas.set = place->set;
    }
    if (rank == all->viewer) {
        note_viewers_shard(all, place);
    }
    return CKPTD_OK;
}

ckptd_code coverage_add(coverage *all, uint32_t rank, const ckptd_tensor *tensor,
                        coverage_place *place, ckptd_error *error)
{
    *place = (coverage_place){.shared = COVERAGE_NONE, .shard = COVERAGE_NONE};
    if (tensor->alias_of != NULL) {
        return add_alias(all, rank, tensor, error);
    }
    visit group;
    if (tensor_is_replica(tensor)) {
        TRY(add_replica(all, rank, tensor, &group, error));
        place->shared = group.position;
    }
    if (tensor->part == CKPTD_WHOLE) {
        return CKPTD_OK;
    }
    const tally fresh = {.key = key_of(tensor->name, SCOPE_TENSORS),
                         .of = TALLY_TENSOR,
                         .tensor.first_set = tiling_begin(tensor)};
    visit found;
    TRY(join(all, rank, tensor, fresh, &found, error));
    place->shared = found.position;
    place->is_further = found.is_same_rank;
    if (all->allows_sets) {
        return add_to_set(all, rank, tensor, tensor_is_replica(tensor) ? &group : NULL, place,
                          error);
    }
    if (tensor_is_copy(tensor)) {
        return CKPTD_OK;
    }
    tiling *sum = &all->tallies.items[found.position].tensor.first_set;
    const ckptd_code code = tiling_add(sum, tensor, error);
    all->needs_sets = sum->is_overfull;
    return code;
}

/* A rank reads all of a sharded tensor through its own aliases, so they must be everyone's. */
static ckptd_code check_aliases(const coverage *all, const tally *sum, ckptd_error *error)
{
    const bool is_sharded = *find_cell(all, key_of(sum->name, SCOPE_TENSORS)) != 0;
    const bool is_varied =
        !hash_equal(sum->other_target, (hash128){0}) &&
        (*find_cell(all, sum->layout) != 0 || *find_cell(all, sum->other_target) != 0);
    return is_sharded || is_varied
               ? error_set(error, CKPTD_ERR_MISMATCH,
                           "tensor '%s' is an alias on rank %u, and %s on another: ranks must tie "
                           "the same sharded tensors, also where their shards are empty",
                           sum->name, sum->first_rank,
                           is_sharded ? "a shard" : "an alias of something else")
               : CKPTD_OK;
}

static ckptd_code check_tally(const coverage *all, const tally *sum, ckptd_error *error)
{
    if (sum->of == TALLY_ALIAS) {
        return check_aliases(all, sum, error);
    }
    if (sum->of == TALLY_TENSOR) {
        return tiling_finish(&sum->tensor.first_set, sum->name, error);
    }
    if (sum->of == TALLY_REPLICAS && sum->replicas.writers != 1) {
        return error_set(error, CKPTD_ERR_MISMATCH,
                         "tensor '%s' is a replica on rank %u, but %u ranks of its group wrote it: "
                         "they must all save the same replicas and parts, and exactly one must be "
                         "number 0",
                         sum->name, sum->first_rank, sum->replicas.writers);
    }
    if (sum->of == TALLY_SHARD && !sum->shard.is_empty) {
        const tally *whole = &all->tallies.items[sum->shard.tensor];
        if (sum->shard.occurrences != whole->tensor.sets) {
            return error_set(error, CKPTD_ERR_MISMATCH,
                             "the shards of tensor '%s' overlap: one is saved %u times, and that "
                             "of rank %u only %u",
                             whole->name, whole->tensor.sets, sum->first_rank,
                             sum->shard.occurrences);
        }
    }
    return CKPTD_OK;
}

ckptd_code coverage_finish(const coverage *all, ckptd_error *error)
{
    for (size_t i = 0; i < all->tallies.count; i++) {
        TRY(check_tally(all, &all->tallies.items[i], error));
    }
    return CKPTD_OK;
}

uint32_t coverage_choose_set(const coverage *all, size_t shard)
{
    const tally *wanted = &all->tallies.items[shard];
    const tally *whole = &all->tallies.items[wanted->shard.tensor];
    if (wanted->shard.viewers_set > 0) {
        return wanted->shard.viewers_set - 1;
    }
    if (whole->tensor.viewers_shard == 0 || whole->tensor.sets < 2) {
        return 0;
    }
    const tally *own = &all->tallies.items[whole->tensor.viewers_shard - 1];
    if (own->shard.occurrences == whole->tensor.sets) {
        return own->shard.viewers_set - 1;
    }
    /* Several ranks of a set have this same empty shard, so counting cannot place the viewer. In a
     * device mesh, the sets follow each other at even distances. */
    return (all->viewer - whole->first_rank) / whole->tensor.set_distance % whole->tensor.sets;
}

void coverage_free(coverage *all)
{
    free(all->tallies.items);
    free(all->cells);
    arena_free(&all->names);
    *all = (coverage){0};
}

typedef struct checker {
    coverage all;
    uint32_t rank;
    ckptd_error mismatch; /* kept apart, since it is not the index that is wrong */
} checker;

static ckptd_code check_line(void *context, const char *text, size_t length, ckptd_error *error)
{
    checker *self = context;
    cJSON *object = NULL;
    TRY(json_parse(text, length, CKPTD_ERR_DAMAGED, &object, error));
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    index_entry line;
    coverage_place place;
    ckptd_code code = CKPTD_OK;
    if (json_find(object, "tensor") != NULL && self->mismatch.code == CKPTD_OK &&
        (code = index_entry_read_tensor(&in, object, &line)) == CKPTD_OK) {
        self->mismatch.code =
            coverage_add(&self->all, self->rank, &line.tensor, &place, &self->mismatch);
    }
    cJSON_Delete(object);
    return code;
}

static ckptd_code check_ranks(checker *self, const folder *save, uint32_t ranks, ckptd_error *error)
{
    for (; self->rank < ranks; self->rank++) {
        file_record found;
        TRY(index_scan(save, self->rank, NULL, check_line, self, &found, error));
        if (self->mismatch.code != CKPTD_OK) {
            *error = self->mismatch;
            return error_code(error);
        }
    }
    return coverage_finish(&self->all, error);
}

ckptd_code coverage_check(const folder *save, uint32_t ranks, bool *has_sets, ckptd_error *error)
{
    checker self = {0};
    ckptd_code code = check_ranks(&self, save, ranks, error);
    *has_sets = self.all.needs_sets;
    if (*has_sets) {
        coverage_free(&self.all);
        self = (checker){.all.allows_sets = true};
        code = check_ranks(&self, save, ranks, error);
    }
    coverage_free(&self.all);
    return code;
}
