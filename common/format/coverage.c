/* Each line finds its records in a hash table, whose keys are hashes of a name and a scope: one
 * record for a sharded tensor, one for a group of replicas, one for an alias and, where sets are
 * allowed, one for each distinct shard. A line is checked against the first of its record, and its
 * box or range is added to the tensor's tiling. At the end, every tiling must be exact, every group
 * must have one writer, and every shard must occur once in each set.
 *
 * All that does not fit is CKPTD_ERR_MISMATCH. Shards that add up to more than their tensor also
 * set needs_sets, and the caller then starts again with sets allowed. */
#include "common/format/coverage.h"

#include <assert.h>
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

static uint32_t *find_bucket(const coverage *all, hash128 key)
{
    assert(all->records.count < all->bucket_count); /* so an empty bucket ends the search */
    for (size_t at = key.low;; at++) {
        uint32_t *bucket = &all->buckets[at & (all->bucket_count - 1)];
        if (*bucket == 0 || hash_equal(all->records.items[*bucket - 1].key, key)) {
            return bucket;
        }
    }
}

static bool make_room(coverage *all)
{
    if (2 * all->records.count < all->bucket_count) {
        return true;
    }
    const size_t count = size_max(2 * all->bucket_count, 64);
    uint32_t *buckets = calloc(count, sizeof *buckets);
    if (buckets == NULL) {
        return false;
    }
    free(all->buckets);
    all->buckets = buckets;
    all->bucket_count = count;
    for (size_t i = 0; i < all->records.count; i++) {
        *find_bucket(all, all->records.items[i].key) = (uint32_t)i + 1;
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

/* The record that a line has found. */
typedef struct lookup {
    size_t position;
    bool is_first;
    bool is_same_rank; /* as the line before it in that record */
} lookup;

/* Finds the record with the key of `fresh`, or else adds that. */
static ckptd_code find_or_start(coverage *all, uint32_t rank, coverage_record fresh, lookup *found,
                                ckptd_error *error)
{
    if (!make_room(all)) {
        return error_no_memory(error);
    }
    uint32_t *bucket = find_bucket(all, fresh.key);
    found->is_first = *bucket == 0;
    if (found->is_first) {
        fresh.first_rank = rank;
        fresh.name = arena_strdup(&all->names, fresh.name);
        if (fresh.name == NULL || !array_push(&all->records, fresh)) {
            return error_no_memory(error);
        }
        *bucket = (uint32_t)all->records.count;
    }
    found->position = *bucket - 1;
    coverage_record *record = &all->records.items[found->position];
    assert(record->last_rank <= rank);
    found->is_same_rank = !found->is_first && record->last_rank == rank;
    record->last_rank = rank;
    return CKPTD_OK;
}

/* The same, and checks that the tensor is like those before it. */
static ckptd_code find_alike(coverage *all, uint32_t rank, const ckptd_tensor *tensor,
                             coverage_record fresh, lookup *found, ckptd_error *error)
{
    fresh.name = tensor->name;
    fresh.layout = hash_layout(tensor);
    TRY(find_or_start(all, rank, fresh, found, error));
    const coverage_record *first = &all->records.items[found->position];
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
    const coverage_record fresh = {.key = key_of(alias->name, SCOPE_ALIASES),
                                   .name = alias->name,
                                   .subject = COVERAGE_OF_ALIAS,
                                   .layout = key_of(alias->alias_of, SCOPE_TENSORS),
                                   .other_target = {0}};
    lookup found;
    TRY(find_or_start(all, rank, fresh, &found, error));
    coverage_record *first = &all->records.items[found.position];
    if (!hash_equal(first->layout, fresh.layout)) {
        first->other_target = fresh.layout;
    }
    return CKPTD_OK;
}

static ckptd_code add_replica(coverage *all, uint32_t rank, const ckptd_tensor *tensor,
                              lookup *group, ckptd_error *error)
{
    const coverage_record fresh = {.key = key_of_part(tensor, tensor->replica_group),
                                   .subject = COVERAGE_OF_REPLICAS,
                                   .replicas = {0}};
    TRY(find_alike(all, rank, tensor, fresh, group, error));
    /* A rank may list the same empty shard more than once. */
    if (!tensor_is_copy(tensor) && !(group->is_same_rank && tensor->size_bytes == 0)) {
        all->records.items[group->position].replicas.writers++;
    }
    return CKPTD_OK;
}

/* Counts one more occurrence of the shard, which gives it its set. */
static ckptd_code count_occurrence(coverage *all, const ckptd_tensor *tensor, const lookup *found,
                                   coverage_place *place, ckptd_error *error)
{
    coverage_record *shard = &all->records.items[place->shard];
    coverage_record *record = &all->records.items[place->shared];
    place->set = shard->shard.occurrences++;
    if (shard->shard.is_empty) {
        return CKPTD_OK;
    }
    if (found->is_same_rank) {
        return error_set(error, CKPTD_ERR_MISMATCH,
                         "the shards of tensor '%s' overlap: rank %u has the same one twice",
                         tensor->name, shard->last_rank);
    }
    if (place->set == 1 && record->tensor.sets == 1) {
        record->tensor.set_distance = shard->last_rank - shard->first_rank;
    }
    record->tensor.sets = (uint32_t)size_max(record->tensor.sets, shard->shard.occurrences);
    if (place->set > 0) {
        return CKPTD_OK;
    }
    return tiling_add(&record->tensor.first_set, tensor, error);
}

/* The viewer belongs to the set of its first shard that is not empty. */
static void note_viewers_shard(coverage *all, const coverage_place *place)
{
    coverage_record *records = all->records.items;
    size_t *noted = &records[place->shared].tensor.viewers_shard;
    records[place->shard].shard.viewers_set = place->set + 1;
    if (*noted == 0 || records[*noted - 1].shard.is_empty) {
        *noted = place->shard + 1;
    }
}

/* `group` is NULL unless the shard is a replica. */
static ckptd_code add_to_set(coverage *all, uint32_t rank, const ckptd_tensor *tensor,
                             const lookup *group, coverage_place *place, ckptd_error *error)
{
    const coverage_record fresh = {
        .key = key_of_part(tensor, SCOPE_SHARDS),
        .name = "",
        .subject = COVERAGE_OF_SHARD,
        .shard = {.tensor = place->shared, .is_empty = tensor->size_bytes == 0}};
    lookup found;
    TRY(find_or_start(all, rank, fresh, &found, error));
    place->shard = found.position;
    if (group == NULL || group->is_first) {
        TRY(count_occurrence(all, tensor, &found, place, error));
    } else {
        place->set = all->records.items[group->position].replicas.set;
    }
    if (group != NULL) {
        all->records.items[group->position].replicas.set = place->set;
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
    lookup group;
    if (tensor_is_replica(tensor)) {
        TRY(add_replica(all, rank, tensor, &group, error));
        place->shared = group.position;
    }
    if (tensor->part == CKPTD_WHOLE) {
        return CKPTD_OK;
    }
    const coverage_record fresh = {.key = key_of(tensor->name, SCOPE_TENSORS),
                                   .subject = COVERAGE_OF_TENSOR,
                                   .tensor.first_set = tiling_begin(tensor)};
    lookup found;
    TRY(find_alike(all, rank, tensor, fresh, &found, error));
    place->shared = found.position;
    place->is_further = found.is_same_rank;
    if (all->allows_sets) {
        return add_to_set(all, rank, tensor, tensor_is_replica(tensor) ? &group : NULL, place,
                          error);
    }
    if (tensor_is_copy(tensor)) {
        return CKPTD_OK;
    }
    tiling *record = &all->records.items[found.position].tensor.first_set;
    const ckptd_code code = tiling_add(record, tensor, error);
    all->needs_sets = record->is_overfull;
    return code;
}

/* A rank reads all of a sharded tensor through its own aliases, so they must be everyone's. */
static ckptd_code check_aliases(const coverage *all, const coverage_record *record,
                                ckptd_error *error)
{
    const bool is_sharded = *find_bucket(all, key_of(record->name, SCOPE_TENSORS)) != 0;
    const bool is_varied =
        !hash_equal(record->other_target, (hash128){0}) &&
        (*find_bucket(all, record->layout) != 0 || *find_bucket(all, record->other_target) != 0);
    if (is_sharded || is_varied) {
        return error_set(error, CKPTD_ERR_MISMATCH,
                         "tensor '%s' is an alias on rank %u, and %s on another: ranks must tie "
                         "the same sharded tensors, also where their shards are empty",
                         record->name, record->first_rank,
                         is_sharded ? "a shard" : "an alias of something else");
    }
    return CKPTD_OK;
}

static ckptd_code check_record(const coverage *all, const coverage_record *record,
                               ckptd_error *error)
{
    if (record->subject == COVERAGE_OF_ALIAS) {
        return check_aliases(all, record, error);
    }
    if (record->subject == COVERAGE_OF_TENSOR) {
        return tiling_finish(&record->tensor.first_set, record->name, error);
    }
    if (record->subject == COVERAGE_OF_REPLICAS && record->replicas.writers != 1) {
        return error_set(error, CKPTD_ERR_MISMATCH,
                         "tensor '%s' is a replica on rank %u, but %u ranks of its group wrote it: "
                         "they must all save the same replicas and parts, and exactly one must be "
                         "number 0",
                         record->name, record->first_rank, record->replicas.writers);
    }
    if (record->subject == COVERAGE_OF_SHARD && !record->shard.is_empty) {
        const coverage_record *whole = &all->records.items[record->shard.tensor];
        if (record->shard.occurrences != whole->tensor.sets) {
            return error_set(error, CKPTD_ERR_MISMATCH,
                             "the shards of tensor '%s' overlap: one is saved %u times, and that "
                             "of rank %u only %u",
                             whole->name, whole->tensor.sets, record->first_rank,
                             record->shard.occurrences);
        }
    }
    return CKPTD_OK;
}

ckptd_code coverage_finish(const coverage *all, ckptd_error *error)
{
    for (size_t i = 0; i < all->records.count; i++) {
        TRY(check_record(all, &all->records.items[i], error));
    }
    return CKPTD_OK;
}

uint32_t coverage_choose_set(const coverage *all, size_t shard)
{
    const coverage_record *wanted = &all->records.items[shard];
    assert(all->allows_sets && wanted->subject == COVERAGE_OF_SHARD);
    const coverage_record *whole = &all->records.items[wanted->shard.tensor];
    if (wanted->shard.viewers_set > 0) {
        return wanted->shard.viewers_set - 1;
    }
    if (whole->tensor.viewers_shard == 0 || whole->tensor.sets < 2) {
        return 0;
    }
    const coverage_record *own = &all->records.items[whole->tensor.viewers_shard - 1];
    if (own->shard.occurrences == whole->tensor.sets) {
        return own->shard.viewers_set - 1;
    }
    /* Several ranks of a set have this same empty shard, so counting cannot place the viewer. In a
     * device mesh, the sets follow each other at even distances. */
    return (all->viewer - whole->first_rank) / whole->tensor.set_distance % whole->tensor.sets;
}

void coverage_free(coverage *all)
{
    free(all->records.items);
    free(all->buckets);
    arena_free(&all->names);
    *all = (coverage){0};
}

typedef struct checker {
    coverage all;
    uint32_t rank;
    ckptd_error mismatch; /* kept apart, since it is not the index that is wrong */
} checker;

static ckptd_code check_tensor(void *context, json_in *in, const cJSON *object, index_entry *line)
{
    (void)in;
    (void)object;
    checker *self = context;
    if (self->mismatch.code == CKPTD_OK) {
        coverage_place place;
        self->mismatch.code =
            coverage_add(&self->all, self->rank, &line->tensor, &place, &self->mismatch);
    }
    return CKPTD_OK;
}

static ckptd_code check_ranks(checker *self, store save, uint32_t ranks, ckptd_error *error)
{
    static const index_entry_handlers handlers = {.on_tensor = check_tensor};
    for (; self->rank < ranks; self->rank++) {
        TRY(index_entry_read_all(save, self->rank, NULL, &handlers, self, error));
        if (self->mismatch.code != CKPTD_OK) {
            *error = self->mismatch;
            return error_code(error);
        }
    }
    return coverage_finish(&self->all, error);
}

ckptd_code coverage_check(store save, uint32_t ranks, bool *has_sets, ckptd_error *error)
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
