#include "daemon/pipeline/base_index.h"

#include <stdlib.h>
#include <string.h>

#include "common/codec/chunk.h"
#include "common/format/index_entry.h"
#include "common/repo/catalog.h"
#include "common/tensor/name_map.h"
#include "proto/message.h"

typedef struct matcher {
    chunk_list *list;
    base_index_part *loaded;
    ckptd_codec codec;
    name_map names;
    size_t *matched; /* by the first tensor of a name: the last one matched plus one, or 0 */
    size_t listed_packs;
} matcher;

/* The position of a tensor's first parcel, or of the first after it. */
static size_t first_parcel(const chunk_list *list, size_t tensor)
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

static void add_member(matcher *self, base_index_pack *pack, size_t at, const chunk_place *place)
{
    chunk_desc *own = &self->list->all.items[at];
    own->place = *place;
    own->has_earlier = true;
    pack->is_unfit |=
        place->offset < pack->end_offset || (pack->last != BASE_INDEX_END && at < pack->last);
    *(pack->last == BASE_INDEX_END ? &pack->first : &self->loaded->next[pack->last]) = at;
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

static ckptd_code match_tensor(matcher *self, json_in *in, const cJSON *object)
{
    index_entry line;
    TRY(index_entry_read_tensor(in, object, &line));
    const chunk_list *list = self->list;
    const size_t tensor = take_tensor(self, line.tensor.name);
    const bool is_kept =
        tensor != NAME_MAP_ABSENT && list->layout->tensors[tensor].dtype == line.tensor.dtype;
    size_t at = is_kept ? first_parcel(list, tensor) : list->all.count;
    uint64_t left_bytes = line.tensor.size_bytes;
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
        if (own != NULL && own->tensor == tensor && own->raw_bytes == raw_bytes &&
            !own->has_earlier) {
            own->has_nan = has_nan;
            add_member(self, pack, at, &place);
        } else {
            pack->is_unfit = true;
        }
        left_bytes -= raw_bytes;
        at++;
    }
    return in->code;
}

static ckptd_code match_pack(matcher *self, json_in *in, const cJSON *object)
{
    if (json_count(in, object, "pack") != self->listed_packs) {
        json_reject(in, "pack", "the next number");
    }
    const file_record record = checksum_read_record(in, object);
    TRY(in->code);
    base_index_pack *pack = NULL;
    TRY(find_pack(self, self->listed_packs++, &pack, in->error));
    pack->record = record;
    return CKPTD_OK;
}

static ckptd_code match_line(void *context, const char *text, size_t length, ckptd_error *error)
{
    matcher *self = context;
    cJSON *object = NULL;
    TRY(json_parse(text, length, CKPTD_ERR_DAMAGED, &object, error));
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    ckptd_code code = CKPTD_OK;
    if (json_find(object, "tensor") != NULL) {
        code = match_tensor(self, &in, object);
    } else if (json_find(object, "pack") != NULL) {
        code = match_pack(self, &in, object);
    } else if (json_find(object, "save") != NULL &&
               strcmp(json_text(&in, object, "codec"), message_codec_name(self->codec)) != 0) {
        code = error_set(error, CKPTD_ERR_MISMATCH, "it was written with another codec");
    }
    cJSON_Delete(object);
    return code;
}

static ckptd_code match_index(matcher *self, uint32_t rank, const file_record *expected,
                              ckptd_error *error)
{
    const table *layout = self->list->layout;
    base_index_part *loaded = self->loaded;
    loaded->next = calloc(self->list->all.count, sizeof *loaded->next);
    self->matched = calloc(layout->count, sizeof *self->matched);
    if (loaded->next == NULL || self->matched == NULL) {
        return error_no_memory(error);
    }
    TRY(name_map_build_repeating(&self->names, &layout->tensors[0].name, sizeof *layout->tensors,
                                 layout->count, error));
    file_record found;
    const ckptd_code code =
        index_scan(&loaded->checkpoint, rank, expected, match_line, self, &found, error);
    name_map_free(&self->names);
    for (size_t i = 0; i < loaded->packs.count; i++) {
        base_index_pack *pack = &loaded->packs.items[i];
        pack->is_unfit |= pack->end_offset > pack->record.size_bytes;
    }
    for (size_t i = 0; code != CKPTD_OK && i < self->list->all.count; i++) {
        self->list->all.items[i].has_earlier = false;
    }
    return code;
}

ckptd_code base_index_load(const folder *run, uint32_t rank, ckptd_codec codec, chunk_list *list,
                           base_index_part *loaded, ckptd_error *error)
{
    *loaded = (base_index_part){.checkpoint.fd = -1};
    catalog_head tip;
    TRY(catalog_find_head(run, &tip, error));
    if (!tip.found || tip.item.is_link) {
        return error_set(error, CKPTD_ERR_NOT_FOUND, "there is no checkpoint to link to");
    }
    manifest parsed;
    TRY(catalog_open(run, tip.item, &loaded->checkpoint, &parsed, error));
    matcher self = {.list = list, .loaded = loaded, .codec = codec};
    const ckptd_code code = rank < parsed.meta.ranks
                                ? match_index(&self, rank, &parsed.indexes[rank], error)
                                : error_set(error, CKPTD_ERR_NOT_FOUND, "it had fewer ranks");
    free(self.matched);
    manifest_free(&parsed);
    return code;
}

void base_index_free(base_index_part *loaded)
{
    folder_close(&loaded->checkpoint);
    free(loaded->packs.items);
    free(loaded->next);
}
