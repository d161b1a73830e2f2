/* Comparing every two shards would take quadratic time. Instead each boundary on each axis gets a
 * pseudo-random number, and a box weighs the product, over the axes, of the difference between its
 * two boundaries' numbers. Weights add up as volumes do, so the shards' sum is the whole tensor's
 * weight if they tile it. If they do not, the sums differ but for a chance of about 2^-55. */
#include "proto/format/cover.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "proto/format/index.h"
#include "proto/format/tensor.h"

#define PRIME ((UINT64_C(1) << 61) - 1)

__extension__ typedef unsigned __int128 wide;

static uint64_t boundary_number(uint32_t dim, uint64_t position)
{
    const uint64_t key[] = {dim, position};
    return hash_bytes(key, sizeof key).low % PRIME;
}

/* `offset` may be NULL, for zeros. */
static uint64_t weigh(uint32_t dims, const uint64_t *offset, const uint64_t *extent)
{
    uint64_t weight = 1;
    for (uint32_t dim = 0; dim < dims; dim++) {
        const uint64_t start = offset != NULL ? offset[dim] : 0;
        const uint64_t side =
            PRIME + boundary_number(dim, start + extent[dim]) - boundary_number(dim, start);
        weight = (uint64_t)((wide)weight * side % PRIME);
    }
    return weight;
}

static hash128 hash_layout(const ckptd_tensor *tensor, bool with_part)
{
    uint64_t numbers[2 + 3 * CKPTD_MAX_DIMS] = {tensor->dtype, with_part ? tensor->part : 0};
    const size_t part_bytes = with_part ? tensor_part_dims(tensor) * sizeof *numbers : 0;
    char *end = mempcpy(numbers + 2, tensor->shape, tensor->ndim * sizeof *numbers);
    end = mempcpy(end, tensor->part_offset, part_bytes);
    end = mempcpy(end, tensor->part_extent, part_bytes);
    return hash_bytes(numbers, (size_t)(end - (char *)numbers));
}

static uint32_t *find_cell(const cover *all, hash128 key)
{
    for (size_t at = key.low;; at++) {
        uint32_t *cell = &all->cells[at & (all->cell_count - 1)];
        if (*cell == 0 || hash_equal(all->tallies.items[*cell - 1].key, key)) {
            return cell;
        }
    }
}

static bool make_room(cover *all)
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
#define SCOPE_SHARDS UINT64_MAX
#define SCOPE_ALIASES (UINT64_MAX - 1)

static hash128 key_of(const char *name, uint64_t scope)
{
    const hash128 of_name = hash_bytes(name, strlen(name));
    const uint64_t identity[] = {of_name.high, of_name.low, scope};
    return hash_bytes(identity, sizeof identity);
}

static ckptd_code find_or_start(cover *all, tally fresh, size_t *position, ckptd_error *error)
{
    if (!make_room(all)) {
        return error_no_memory(error);
    }
    uint32_t *cell = find_cell(all, fresh.key);
    if (*cell == 0) {
        fresh.name = arena_strdup(&all->names, fresh.name);
        if (fresh.name == NULL || !array_push(&all->tallies, fresh)) {
            return error_no_memory(error);
        }
        *cell = (uint32_t)all->tallies.count;
    }
    *position = *cell - 1;
    return CKPTD_OK;
}

/* Finds the tally, and checks that the tensor is like those before it. */
static ckptd_code join(cover *all, uint32_t rank, const tensor_line *line, bool is_replica,
                       size_t *position, ckptd_error *error)
{
    const ckptd_tensor *tensor = &line->tensor;
    const uint64_t elements = tensor_elements(tensor->shape, tensor->ndim);
    const tally fresh = {
        .key = key_of(tensor->name, is_replica ? tensor->replica_group : SCOPE_SHARDS),
        .name = tensor->name,
        .of = is_replica ? TALLY_REPLICAS : TALLY_SHARDS,
        .first_rank = rank,
        .layout = hash_layout(tensor, is_replica),
        .elements = elements,
        .missing_elements = elements};
    TRY(find_or_start(all, fresh, position, error));
    const tally *first = &all->tallies.items[*position];
    if (!hash_equal(first->layout, fresh.layout)) {
        return error_set(error, CKPTD_ERR_MISMATCH,
                         "tensor '%s' is %s on rank %u, and has another dtype, shape%s on rank %u",
                         tensor->name,
                         tensor_describe(tensor->dtype, tensor->ndim, tensor->shape).text, rank,
                         is_replica ? " or part" : "", first->first_rank);
    }
    return CKPTD_OK;
}

static ckptd_code add_shard(tally *sum, const ckptd_tensor *shard, ckptd_error *error)
{
    const uint32_t dims = tensor_part_dims(shard);
    const uint64_t elements = tensor_elements(shard->part_extent, dims);
    if (elements == 0) {
        return CKPTD_OK;
    }
    if (sum->kind == CKPTD_WHOLE) {
        sum->kind = shard->part;
        sum->missing_weight =
            weigh(dims, NULL, shard->part == CKPTD_BOX ? shard->shape : &sum->elements);
    }
    if (sum->kind != shard->part) {
        return error_set(error, CKPTD_ERR_MISMATCH,
                         "tensor '%s' has both boxes and ranges as shards", shard->name);
    }
    if (elements > sum->missing_elements) {
        return error_set(error, CKPTD_ERR_MISMATCH, "the shards of tensor '%s' overlap",
                         shard->name);
    }
    sum->missing_elements -= elements;
    sum->missing_weight =
        (sum->missing_weight + PRIME - weigh(dims, shard->part_offset, shard->part_extent)) % PRIME;
    return CKPTD_OK;
}

static ckptd_code add_alias(cover *all, uint32_t rank, const ckptd_tensor *alias,
                            ckptd_error *error)
{
    const tally fresh = {.key = key_of(alias->name, SCOPE_ALIASES),
                         .name = alias->name,
                         .of = TALLY_ALIASES,
                         .first_rank = rank,
                         .layout = key_of(alias->alias_of, SCOPE_SHARDS)};
    size_t position = 0;
    TRY(find_or_start(all, fresh, &position, error));
    tally *first = &all->tallies.items[position];
    first->other_target =
        hash_equal(first->layout, fresh.layout) ? first->other_target : fresh.layout;
    return CKPTD_OK;
}

/* A rank reads all of a sharded tensor through its own aliases, so they must be everyone's. */
static ckptd_code check_aliases(const cover *all, const tally *sum, ckptd_error *error)
{
    const bool is_sharded = *find_cell(all, key_of(sum->name, SCOPE_SHARDS)) != 0;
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

ckptd_code cover_add(cover *all, uint32_t rank, const tensor_line *line, size_t *shared,
                     ckptd_error *error)
{
    const ckptd_tensor *tensor = &line->tensor;
    *shared = SIZE_MAX;
    if (tensor->alias_of != NULL) {
        return add_alias(all, rank, tensor, error);
    }
    if (tensor_is_replica(tensor)) {
        TRY(join(all, rank, line, true, shared, error));
        all->tallies.items[*shared].writers += !tensor_is_copy(tensor);
    }
    if (tensor->part == CKPTD_WHOLE) {
        return CKPTD_OK;
    }
    TRY(join(all, rank, line, false, shared, error));
    return tensor_is_copy(tensor) ? CKPTD_OK
                                  : add_shard(&all->tallies.items[*shared], tensor, error);
}

ckptd_code cover_finish(const cover *all, ckptd_error *error)
{
    for (size_t i = 0; i < all->tallies.count; i++) {
        const tally *sum = &all->tallies.items[i];
        if (sum->of == TALLY_ALIASES) {
            TRY(check_aliases(all, sum, error));
        }
        if (sum->of == TALLY_REPLICAS && sum->writers != 1) {
            return error_set(
                error, CKPTD_ERR_MISMATCH,
                "tensor '%s' is a replica on rank %u, but %u ranks of its group wrote it: "
                "they must all save the same replicas, and exactly one must be number 0",
                sum->name, sum->first_rank, sum->writers);
        }
        if (sum->of == TALLY_SHARDS && sum->missing_elements > 0) {
            return error_set(error, CKPTD_ERR_MISMATCH,
                             "the shards of tensor '%s' leave a gap: they have %" PRIu64
                             " of its %" PRIu64 " elements",
                             sum->name, sum->elements - sum->missing_elements, sum->elements);
        }
        if (sum->of == TALLY_SHARDS && sum->missing_weight != 0) {
            return error_set(error, CKPTD_ERR_MISMATCH,
                             "the shards of tensor '%s' overlap, and leave a gap elsewhere",
                             sum->name);
        }
    }
    return CKPTD_OK;
}

void cover_free(cover *all)
{
    free(all->tallies.items);
    free(all->cells);
    arena_free(&all->names);
    *all = (cover){0};
}

typedef struct checker {
    cover all;
    uint32_t rank;
    ckptd_error mismatch; /* kept apart, since it is not the index that is wrong */
} checker;

static ckptd_code check_line(void *context, const char *text, size_t length, ckptd_error *error)
{
    checker *self = context;
    cJSON *object = NULL;
    TRY(json_parse(text, length, CKPTD_ERR_DAMAGED, &object, error));
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    tensor_line line;
    size_t shared = 0;
    ckptd_code code = CKPTD_OK;
    if (json_find(object, "tensor") != NULL && self->mismatch.code == CKPTD_OK &&
        (code = line_read_tensor(&in, object, &line)) == CKPTD_OK) {
        self->mismatch.code = cover_add(&self->all, self->rank, &line, &shared, &self->mismatch);
    }
    cJSON_Delete(object);
    return code;
}

ckptd_code cover_check(const folder *save, uint32_t ranks, ckptd_error *error)
{
    checker self = {0};
    ckptd_code code = CKPTD_OK;
    for (; code == CKPTD_OK && self.rank < ranks; self.rank++) {
        file_record found;
        code = index_scan(save, self.rank, NULL, check_line, &self, &found, error);
        if (code == CKPTD_OK && self.mismatch.code != CKPTD_OK) {
            *error = self.mismatch;
            code = error->code;
        }
    }
    code = code == CKPTD_OK ? cover_finish(&self.all, error) : code;
    cover_free(&self.all);
    return code;
}
