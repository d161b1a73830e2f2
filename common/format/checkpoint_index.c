/* Loading streams the indexes of all ranks, in order. Each line that has bytes becomes a part with
 * its chunks, and coverage.c groups the parts of one tensor. The viewer, the rank for which it is
 * loaded, then gets its own tensors and every sharded one, each with the chain of parts to read.
 * Aliases are resolved last, and the side files are checked.
 *
 * Nothing in an index is trusted, whatever its checksum says: numbers that do not fit, chunks that
 * overlap and parts that no commit would have let through are CKPTD_ERR_DAMAGED. If several sets of
 * ranks turn out to hold one tensor, loading starts again, and tells the sets apart. */
#include "common/format/checkpoint_index.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "common/codec/chunk.h"
#include "common/format/coverage.h"
#include "common/format/names.h"
#include "common/format/required_file.h"
#include "common/format/side_edits.h"
#include "common/tensor/tensor.h"

typedef struct loader {
    checkpoint_index *loaded;
    uint32_t ranks;
    uint32_t viewer;
    coverage shared;                /* a record's `user` is its last part's position plus one */
    ARRAY(size_t) record_of;        /* for each of the viewer's tensors, or COVERAGE_NONE */
    ARRAY(stored_tensor) elsewhere; /* one shard of each tensor, with its record in last_part */
    ARRAY(coverage_place) places;   /* for each part, if sets are allowed */

    /* Of the index at hand. */
    uint32_t rank;
    size_t first_pack;
    size_t first_chunk;
    size_t tensor_count;
    size_t first_of_file; /* the first of the viewer's tensors that no pack's line follows yet */
} loader;

static ckptd_code read_chunks(loader *self, json_in *in, const cJSON *object, uint64_t size_bytes)
{
    const cJSON *chunks = json_array(in, object, "chunks");
    if ((uint64_t)cJSON_GetArraySize(chunks) != size_div_up(size_bytes, CHUNK_BYTES)) {
        json_reject(in, "chunks", "as many as the tensor's size needs");
    }
    TRY(in->code);
    const cJSON *item = NULL;
    cJSON_ArrayForEach (item, chunks) {
        const uint64_t raw_bytes = size_min(size_bytes, CHUNK_BYTES);
        const chunk_place chunk = index_entry_read_chunk(in, item, self->first_pack, raw_bytes);
        TRY(in->code);
        if (!array_push(&self->loaded->chunks, chunk)) {
            return error_no_memory(in->error);
        }
        size_bytes -= raw_bytes;
    }
    return CKPTD_OK;
}

static const uint64_t *keep_numbers(arena *memory, const uint64_t *numbers, uint32_t count)
{
    uint64_t *kept = arena_alloc(memory, count * sizeof *kept);
    return kept == NULL ? NULL : memcpy(kept, numbers, count * sizeof *kept);
}

/* Makes what a line's tensor points to outlive the line. The parts of one tensor share its name
 * and shape. */
static bool keep_tensor(loader *self, ckptd_tensor *tensor, size_t shared)
{
    arena *memory = &self->loaded->memory;
    const stored_part *previous = NULL;
    if (shared != COVERAGE_NONE && self->shared.records.items[shared].user > 0) {
        previous = &self->loaded->parts.items[self->shared.records.items[shared].user - 1];
    }
    tensor->name = previous != NULL ? previous->name : arena_strdup(memory, tensor->name);
    if (previous != NULL && previous->held.shape != NULL) {
        tensor->shape = previous->held.shape;
    } else {
        tensor->shape = keep_numbers(memory, tensor->shape, tensor->ndim);
    }
    tensor->part_extent = keep_numbers(memory, tensor->part_extent, tensor_part_dims(tensor));
    if (tensor->alias_of != NULL &&
        (tensor->alias_of = arena_strdup(memory, tensor->alias_of)) == NULL) {
        return false;
    }
    if (tensor->view != NULL &&
        (tensor->view = keep_numbers(memory, tensor->view, 1 + tensor->ndim)) == NULL) {
        return false;
    }
    return tensor->name != NULL && tensor->shape != NULL && tensor->part_extent != NULL;
}

/* *last_part is the list that it joins. */
static ckptd_code add_part(loader *self, json_in *in, const cJSON *object,
                           const ckptd_tensor *tensor, size_t *last_part)
{
    checkpoint_index *loaded = self->loaded;
    stored_part part = {.name = tensor->name,
                        .held = region_of(tensor),
                        .size_bytes = tensor->size_bytes,
                        .first_chunk = loaded->chunks.count,
                        .previous = *last_part,
                        .has_nan = json_flag(in, object, "nan")};
    TRY(read_chunks(self, in, object, tensor->size_bytes));
    for (size_t i = part.first_chunk; i < loaded->chunks.count; i++) {
        part.stored_bytes += loaded->chunks.items[i].stored_bytes;
    }
    if (!array_push(&loaded->parts, part)) {
        return error_no_memory(in->error);
    }
    *last_part = loaded->parts.count;
    return CKPTD_OK;
}

static ckptd_entry entry_of(const ckptd_tensor *tensor)
{
    ckptd_entry entry = {
        .name = tensor->name,
        .alias_of = tensor->alias_of,
        .dtype = tensor->dtype,
        .ndim = tensor->ndim,
        .shape = tensor->shape,
        .size_bytes =
            tensor_elements(tensor->shape, tensor->ndim) * ckptd_dtype_size(tensor->dtype),
        .sharing = CKPTD_PER_RANK,
    };
    if (tensor->part != CKPTD_WHOLE) {
        entry.sharing = CKPTD_SHARDED;
    } else if (tensor_is_replica(tensor)) {
        entry.sharing = CKPTD_REPLICATED;
    }
    return entry;
}

static ckptd_code read_tensor(void *context, json_in *in, const cJSON *object, index_entry *line)
{
    loader *self = context;
    if (self->tensor_count++ == CKPTD_MAX_TENSORS) {
        return error_set(in->error, CKPTD_ERR_LIMIT, "it has over %d tensors", CKPTD_MAX_TENSORS);
    }
    ckptd_tensor *tensor = &line->tensor;
    const size_t known = self->shared.records.count;
    coverage_place place = {.shared = COVERAGE_NONE, .shard = COVERAGE_NONE};
    if (self->ranks > 1 || tensor->alias_of == NULL) {
        const ckptd_code code = coverage_add(&self->shared, self->rank, tensor, &place, in->error);
        if (code == CKPTD_ERR_MISMATCH) {
            in->error->code = CKPTD_ERR_DAMAGED;
            return CKPTD_ERR_DAMAGED;
        }
        TRY(code);
    }
    const size_t shared = place.shared;
    if (!keep_tensor(self, tensor, shared)) {
        return error_no_memory(in->error);
    }
    stored_tensor seen = {.entry = entry_of(tensor), .view = tensor->view};
    if (tensor->alias_of == NULL && !tensor_is_copy(tensor)) {
        size_t *chain = &seen.last_part;
        if (shared != COVERAGE_NONE) {
            chain = &self->shared.records.items[shared].user;
        }
        TRY(add_part(self, in, object, tensor, chain));
        if (self->shared.allows_sets && !array_push(&self->places, place)) {
            return error_no_memory(in->error);
        }
    }
    if (place.is_further) {
        return CKPTD_OK;
    }
    if (self->rank == self->viewer) {
        if (!array_push(&self->loaded->tensors, seen) || !array_push(&self->record_of, shared)) {
            return error_no_memory(in->error);
        }
    } else if (tensor->part != CKPTD_WHOLE && shared >= known) {
        seen.last_part = shared;
        if (!array_push(&self->elsewhere, seen)) {
            return error_no_memory(in->error);
        }
    }
    return CKPTD_OK;
}

static ckptd_code read_pack(void *context, const pack_line *line, ckptd_error *error)
{
    loader *self = context;
    checkpoint_index *loaded = self->loaded;
    const stored_pack next = {arena_strdup(&loaded->memory, pack_line_name(line, self->rank).text),
                              line->record, line->path != NULL, line->format,
                              arena_strdup(&loaded->memory, line->key)};
    if (next.name == NULL || next.key == NULL || !array_push(&loaded->packs, next)) {
        return error_no_memory(error);
    }
    for (size_t i = self->first_of_file; next.is_raw && i < loaded->tensors.count; i++) {
        ckptd_entry *entry = &loaded->tensors.items[i].entry;
        entry->file_format = line->format;
        entry->file_path = next.name;
        entry->file_key = next.key;
    }
    self->first_of_file = loaded->tensors.count;
    return CKPTD_OK;
}

static ckptd_code read_file(void *context, json_in *in, const cJSON *object)
{
    checkpoint_index *loaded = ((const loader *)context)->loaded;
    const char *name = side_file_read_name(in, object);
    const file_record record = checksum_read_record(in, object);
    if (record.size_bytes > CKPTD_MAX_FILE_BYTES || loaded->files.count == CKPTD_MAX_FILES) {
        json_reject(in, "file", "within the limits for side files");
    }
    TRY(in->code);
    const stored_file next = {
        .entry = {arena_strdup(&loaded->memory, name), NULL, record.size_bytes}, .record = record};
    if (next.entry.name == NULL || !array_push(&loaded->files, next)) {
        return error_no_memory(in->error);
    }
    return CKPTD_OK;
}

/* No stored byte serves twice, so that a small file cannot stand for a vast tensor. */
static ckptd_code check_places(const loader *self, ckptd_error *error)
{
    const checkpoint_index *loaded = self->loaded;
    uint64_t *ends = calloc(loaded->packs.count - self->first_pack + 1, sizeof *ends);
    if (ends == NULL) {
        return error_no_memory(error);
    }
    ckptd_code code = CKPTD_OK;
    for (size_t i = self->first_chunk; i < loaded->chunks.count; i++) {
        const chunk_place *chunk = &loaded->chunks.items[i];
        assert(chunk->pack >= self->first_pack);
        if (chunk->pack >= loaded->packs.count ||
            chunk->offset < ends[chunk->pack - self->first_pack] ||
            !size_fits(chunk->offset, chunk->stored_bytes,
                       loaded->packs.items[chunk->pack].record.size_bytes)) {
            code = error_set(error, CKPTD_ERR_DAMAGED, "a chunk overlaps another or is in no pack");
            break;
        }
        ends[chunk->pack - self->first_pack] = chunk->offset + chunk->stored_bytes;
    }
    free(ends);
    return code;
}

static ckptd_code load_rank(loader *self, store checkpoint, uint32_t rank,
                            const file_record *expected, ckptd_error *error)
{
    self->rank = rank;
    self->first_pack = self->loaded->packs.count;
    self->first_chunk = self->loaded->chunks.count;
    self->tensor_count = 0;
    static const index_entry_handlers handlers = {
        .on_tensor = read_tensor, .on_pack = read_pack, .on_file = read_file};
    TRY(index_entry_read_all(checkpoint, rank, expected, &handlers, self, error));
    if (check_places(self, error) != CKPTD_OK) {
        return error_prefix(error, "%s", store_path_of(checkpoint, name_index(rank).text).text);
    }
    return CKPTD_OK;
}

static ckptd_code index_names(checkpoint_index *loaded, ckptd_error *error)
{
    const stored_tensor *first = loaded->tensors.items;
    name_map_free(&loaded->names);
    return name_map_build(&loaded->names, first == NULL ? NULL : &first->entry.name, sizeof *first,
                          loaded->tensors.count, CKPTD_ERR_DAMAGED, error);
}

/* Links the parts of each sharded tensor anew, with only the viewer's choice of each shard. */
static void choose_sets(loader *self)
{
    assert(self->places.count == (self->shared.allows_sets ? self->loaded->parts.count : 0));
    coverage_record *records = self->shared.records.items;
    for (size_t i = 0; i < self->places.count; i++) {
        const coverage_place *place = &self->places.items[i];
        if (place->shard == COVERAGE_NONE) {
            continue;
        }
        records[place->shared].user = 0;
        if (place->set == coverage_choose_set(&self->shared, place->shard)) {
            records[place->shard].user = i + 1;
        }
    }
    for (size_t i = 0; i < self->places.count; i++) {
        const coverage_place *place = &self->places.items[i];
        stored_part *part = &self->loaded->parts.items[i];
        if (place->shard == COVERAGE_NONE) {
            continue;
        }
        if (records[place->shard].user == i + 1) {
            part->previous = records[place->shared].user;
            records[place->shared].user = i + 1;
        } else {
            part->previous = 0;
            part->read_instead = records[place->shard].user;
        }
    }
}

/* Gives the viewer's tensors their parts, and adds the sharded ones of which it holds none. */
static ckptd_code gather_parts(loader *self, ckptd_error *error)
{
    checkpoint_index *loaded = self->loaded;
    assert(self->record_of.count == loaded->tensors.count);
    const coverage_record *records = self->shared.records.items;
    for (size_t i = 0; i < self->record_of.count; i++) {
        if (self->record_of.items[i] != COVERAGE_NONE) {
            loaded->tensors.items[i].last_part = records[self->record_of.items[i]].user;
        }
    }
    TRY(index_names(loaded, error));
    size_t missing = 0;
    for (size_t i = 0; i < self->elsewhere.count; i++) {
        if (checkpoint_index_find(loaded, self->elsewhere.items[i].entry.name) == NULL) {
            self->elsewhere.items[missing++] = self->elsewhere.items[i];
        }
    }
    for (size_t i = 0; i < missing; i++) {
        stored_tensor next = self->elsewhere.items[i];
        next.last_part = records[next.last_part].user;
        if (!array_push(&loaded->tensors, next)) {
            return error_no_memory(error);
        }
    }
    if (missing == 0) {
        return CKPTD_OK;
    }
    return index_names(loaded, error);
}

static ckptd_code resolve_view(stored_tensor *view, const ckptd_entry *target, ckptd_error *error)
{
    ckptd_entry *entry = &view->entry;
    if (entry->dtype != target->dtype ||
        !tensor_view_fits(view->view, entry->shape, entry->ndim,
                          tensor_elements(target->shape, target->ndim))) {
        return error_set(error, CKPTD_ERR_DAMAGED, "the view '%s' does not lie in its tensor",
                         entry->name);
    }
    entry->alias_of = NULL;
    entry->view_of = target->name;
    return CKPTD_OK;
}

static ckptd_code resolve_aliases(checkpoint_index *loaded, ckptd_error *error)
{
    for (size_t i = 0; i < loaded->tensors.count; i++) {
        stored_tensor *alias = &loaded->tensors.items[i];
        if (alias->entry.alias_of == NULL) {
            continue;
        }
        const char *name = alias->entry.name;
        const stored_tensor *target = checkpoint_index_find(loaded, alias->entry.alias_of);
        if (target == NULL || target->entry.alias_of != NULL || target->view != NULL) {
            return error_set(error, CKPTD_ERR_DAMAGED, "the alias '%s' names no stored tensor",
                             name);
        }
        if (alias->view != NULL) {
            loaded->has_views = true;
            loaded->tensors.items[target - loaded->tensors.items].is_viewed = true;
            TRY(resolve_view(alias, &target->entry, error));
            continue;
        }
        *alias = *target;
        alias->entry.alias_of = target->entry.name;
        alias->entry.name = name;
        alias->entry.stored_bytes = 0;
    }
    return CKPTD_OK;
}

static ckptd_code link_entries(loader *self, ckptd_error *error)
{
    if (coverage_finish(&self->shared, error) != CKPTD_OK) {
        error->code = CKPTD_ERR_DAMAGED;
        return CKPTD_ERR_DAMAGED;
    }
    choose_sets(self);
    TRY(gather_parts(self, error));
    for (size_t i = 0; i < self->loaded->tensors.count; i++) {
        stored_tensor *tensor = &self->loaded->tensors.items[i];
        for (size_t at = tensor->last_part; at > 0;) {
            const stored_part *part = &self->loaded->parts.items[at - 1];
            tensor->entry.has_nan |= part->has_nan;
            tensor->entry.stored_bytes += part->stored_bytes;
            at = part->previous;
        }
    }
    return resolve_aliases(self->loaded, error);
}

static ckptd_code load_all(loader *self, store checkpoint, const file_record *indexes,
                           ckptd_error *error)
{
    for (uint32_t rank = 0; rank < self->ranks; rank++) {
        TRY(load_rank(self, checkpoint, rank, &indexes[rank], error));
    }
    if (link_entries(self, error) != CKPTD_OK) {
        return error_prefix(error, "%s",
                            store_path_of(checkpoint, name_index(self->viewer).text).text);
    }
    /* Frameworks open side files by name, so they are checked now, while there is a way back. */
    for (size_t i = 0; i < self->loaded->files.count; i++) {
        stored_file *side = &self->loaded->files.items[i];
        TRY(side_edits_check(checkpoint, side->entry.name, &side->record, &side->is_edited, error));
        side->entry.size_bytes = side->record.size_bytes;
    }
    return CKPTD_OK;
}

static void loader_free(loader *self)
{
    coverage_free(&self->shared);
    free(self->record_of.items);
    free(self->elsewhere.items);
    free(self->places.items);
}

ckptd_code checkpoint_index_load(store checkpoint, const file_record *indexes, uint32_t ranks,
                                 uint32_t rank, checkpoint_index *loaded, ckptd_error *error)
{
    assert(rank < ranks);
    *loaded = (checkpoint_index){0};
    const loader fresh = {.loaded = loaded, .ranks = ranks, .viewer = rank, .shared.viewer = rank};
    loader self = fresh;
    ckptd_code code = load_all(&self, checkpoint, indexes, error);
    if (self.shared.needs_sets) {
        loader_free(&self);
        checkpoint_index_free(loaded);
        self = fresh;
        self.shared.allows_sets = true;
        code = load_all(&self, checkpoint, indexes, error);
    }
    loader_free(&self);
    return code;
}

/* The first tensor with a chunk in `pack`, to name when the whole pack is wrong; or NULL. */
static const char *first_tensor_in(const checkpoint_index *loaded, size_t pack)
{
    for (size_t i = 0; i < loaded->parts.count; i++) {
        const stored_part *part = &loaded->parts.items[i];
        for (size_t k = 0; k < size_div_up(part->size_bytes, CHUNK_BYTES); k++) {
            if (loaded->chunks.items[part->first_chunk + k].pack == pack) {
                return part->name;
            }
        }
    }
    return NULL;
}

ckptd_code checkpoint_index_open_pack(store checkpoint, const checkpoint_index *loaded, size_t pack,
                                      store_object *opened, ckptd_error *error)
{
    assert(pack < loaded->packs.count);
    const stored_pack *listed = &loaded->packs.items[pack];
    if (required_file_open(checkpoint, listed->name, listed->record.size_bytes, opened, error) ==
        CKPTD_OK) {
        return CKPTD_OK;
    }
    const char *first = listed->is_raw ? NULL : first_tensor_in(loaded, pack);
    if (first != NULL) {
        error_format_suffix(error, " (it starts with tensor '%s')", first);
    }
    return error_code(error);
}

ckptd_code checkpoint_index_check_packs(store checkpoint, const checkpoint_index *loaded,
                                        ckptd_error *error)
{
    for (size_t pack = 0; pack < loaded->packs.count; pack++) {
        store_object opened;
        TRY(checkpoint_index_open_pack(checkpoint, loaded, pack, &opened, error));
        store_close(&opened);
    }
    return CKPTD_OK;
}

const file_record *checkpoint_index_find_file(const checkpoint_index *loaded, const char *path)
{
    for (size_t i = 0; i < loaded->files.count; i++) {
        if (strcmp(loaded->files.items[i].entry.name, path) == 0) {
            return &loaded->files.items[i].record;
        }
    }
    for (size_t i = 0; i < loaded->packs.count; i++) {
        if (loaded->packs.items[i].is_raw && strcmp(loaded->packs.items[i].name, path) == 0) {
            return &loaded->packs.items[i].record;
        }
    }
    return NULL;
}

const stored_tensor *checkpoint_index_find(const checkpoint_index *loaded, const char *name)
{
    const size_t position = name_map_find(&loaded->names, name);
    return position == NAME_MAP_ABSENT ? NULL : &loaded->tensors.items[position];
}

void checkpoint_index_free(checkpoint_index *loaded)
{
    free(loaded->tensors.items);
    free(loaded->parts.items);
    free(loaded->chunks.items);
    free(loaded->packs.items);
    free(loaded->files.items);
    name_map_free(&loaded->names);
    arena_free(&loaded->memory);
    *loaded = (checkpoint_index){0};
}
