/* The base's index is streamed once. Its lines are matched to the save's tensors by name and dtype,
 * and their chunks by number and size. Whatever has no match keeps its pack from being linked. Any
 * failure leaves the save without a base, and is no failure of the save. */
#include "daemon/pipeline/base_index.h"

#include <stdlib.h>
#include <string.h>

#include "common/codec/chunk.h"
#include "common/format/index_entry.h"
#include "common/store/posix.h"
#include "common/tensor/name_map.h"
#include "proto/message.h"

typedef struct matcher {
    chunk_list *list;
    base_index *loaded;
    ckptd_codec codec;
    name_map names;
    size_t *matched; /* by the first tensor of a name: the last one matched plus one, or 0 */
} matcher;

/* The position of a tensor's first chunk, or of the first after it. */
static size_t first_chunk(const chunk_list *list, size_t tensor)
{
    size_t low = 0;
    for (size_t high = list->all.count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (list->all.items[middle].tensor < tensor) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

/* Chunks name packs whose lines are yet to come, but no index has more packs than it has chunks. */
static ckptd_code find_pack(matcher *self, uint64_t number, base_index_pack **found,
                            ckptd_error *error)
{
    if (number > self->list->all.count) {
        return error_set(error, CKPTD_ERR_MISMATCH, "it has more packs than this save has chunks");
    }
    const base_index_pack empty = {.first = BASE_INDEX_END, .last = BASE_INDEX_END};
    while (self->loaded->packs.count <= number) {
        if (!array_push(&self->loaded->packs, empty)) {
            return error_no_memory(error);
        }
    }
    *found = &self->loaded->packs.items[number];
    return CKPTD_OK;
}

static void add_to_pack(matcher *self, base_index_pack *pack, size_t at, const chunk_place *place)
{
    chunk_desc *own = &self->list->all.items[at];
    own->place = *place;
    own->has_base = true;
    pack->cannot_link |=
        place->offset < pack->end_offset || (pack->last != BASE_INDEX_END && at < pack->last);
    if (pack->last == BASE_INDEX_END) {
        pack->first = at;
    } else {
        self->loaded->next[pack->last] = at;
    }
    self->loaded->next[at] = BASE_INDEX_END;
    pack->last = at;
    pack->end_offset = place->offset + place->stored_bytes;
    pack->raw_bytes += own->raw_bytes;
}

/* The lines that have one name go with the tensors of that name in turn. */
static size_t take_tensor(matcher *self, const char *name)
{
    const size_t first = name_map_find(&self->names, name);
    if (first == NAME_MAP_ABSENT) {
        return NAME_MAP_ABSENT;
    }
    size_t *matched = &self->matched[first];
    const size_t tensor = *matched == 0 ? first : name_map_next(&self->names, *matched - 1);
    if (tensor != NAME_MAP_ABSENT) {
        *matched = tensor + 1;
    }
    return tensor;
}

static ckptd_code match_tensor(void *context, json_in *in, const cJSON *object, index_entry *line)
{
    matcher *self = context;
    const chunk_list *list = self->list;
    const size_t tensor = take_tensor(self, line->tensor.name);
    const bool is_kept =
        tensor != NAME_MAP_ABSENT && list->layout->tensors[tensor].dtype == line->tensor.dtype;
    size_t at = is_kept ? first_chunk(list, tensor) : list->all.count;
    uint64_t left_bytes = line->tensor.size_bytes;
    const bool has_nan = json_flag(in, object, "nan");
    const cJSON *chunks = json_find(object, "chunks");
    const cJSON *item = NULL;
    cJSON_ArrayForEach (item, chunks) {
        const uint64_t raw_bytes = size_min(left_bytes, CHUNK_BYTES);
        const chunk_place place = index_entry_read_chunk(in, item, 0, raw_bytes);
        TRY(in->code);
        base_index_pack *pack = NULL;
        TRY(find_pack(self, place.pack, &pack, in->error));
        chunk_desc *own = at < list->all.count ? &list->all.items[at] : NULL;
        if (own != NULL && own->tensor == tensor && own->raw_bytes == raw_bytes && !own->has_base) {
            own->has_nan = has_nan;
            add_to_pack(self, pack, at, &place);
        } else {
            pack->cannot_link = true;
        }
        left_bytes -= raw_bytes;
        at++;
    }
    return in->code;
}

static ckptd_code match_pack(void *context, const pack_line *line, ckptd_error *error)
{
    base_index_pack *pack = NULL;
    TRY(find_pack(context, line->number, &pack, error));
    pack->record = line->record;
    return CKPTD_OK;
}

static ckptd_code match_codec(void *context, json_in *in, const cJSON *object)
{
    const matcher *self = context;
    if (strcmp(json_text(in, object, "codec"), message_codec_name(self->codec)) != 0) {
        return error_set(in->error, CKPTD_ERR_MISMATCH, "it was written with another codec");
    }
    return CKPTD_OK;
}

static ckptd_code match_index(matcher *self, uint32_t rank, const file_record *expected,
                              ckptd_error *error)
{
    const table *layout = self->list->layout;
    base_index *loaded = self->loaded;
    loaded->next = calloc(self->list->all.count, sizeof *loaded->next);
    self->matched = calloc(layout->count, sizeof *self->matched);
    if (loaded->next == NULL || self->matched == NULL) {
        return error_no_memory(error);
    }
    TRY(name_map_build_repeating(&self->names, &layout->tensors[0].name, sizeof *layout->tensors,
                                 layout->count, error));
    static const index_entry_handlers handlers = {
        .on_save = match_codec, .on_tensor = match_tensor, .on_pack = match_pack};
    const ckptd_code code = index_entry_read_all(posix_store(&loaded->checkpoint), rank, expected,
                                                 &handlers, self, error);
    name_map_free(&self->names);
    for (size_t i = 0; i < loaded->packs.count; i++) {
        base_index_pack *pack = &loaded->packs.items[i];
        pack->cannot_link |= pack->end_offset > pack->record.size_bytes;
    }
    for (size_t i = 0; code != CKPTD_OK && i < self->list->all.count; i++) {
        self->list->all.items[i].has_base = false;
    }
    return code;
}

static ckptd_code open_head(const folder *run, catalog *checkpoints, catalog_item **head,
                            folder *opened, ckptd_error *error)
{
    TRY(catalog_ensure(run, checkpoints, error));
    TRY(catalog_find_head(checkpoints, head, error));
    if (*head == NULL || (*head)->is_link || (*head)->root.meta.is_capture) {
        return error_set(error, CKPTD_ERR_EMPTY, "there is no checkpoint to link to");
    }
    return catalog_item_open(run, *head, opened, error);
}

ckptd_code base_index_load(const folder *run, catalog *checkpoints, uint32_t rank,
                           ckptd_codec codec, chunk_list *list, base_index *loaded,
                           ckptd_error *error)
{
    *loaded = (base_index){.checkpoint.fd = -1};
    catalog_item *head = NULL;
    ckptd_code code = open_head(run, checkpoints, &head, &loaded->checkpoint, error);
    if (code == CKPTD_ERR_NOT_FOUND || code == CKPTD_ERR_DAMAGED) {
        checkpoints->is_listed = false; /* it has changed since the last save */
        code = open_head(run, checkpoints, &head, &loaded->checkpoint, error);
    }
    TRY(code);
    if (rank >= head->root.meta.ranks) {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "it had fewer ranks");
    }
    loaded->item = head;
    matcher self = {.list = list, .loaded = loaded, .codec = codec};
    code = match_index(&self, rank, &head->root.indexes[rank], error);
    free(self.matched);
    return code;
}

void base_index_free(base_index *loaded)
{
    folder_close(&loaded->checkpoint);
    free(loaded->packs.items);
    free(loaded->next);
}
