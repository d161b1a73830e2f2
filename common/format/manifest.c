#include "common/format/manifest.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/format/names.h"
#include "common/format/required_file.h"
#include "common/util/text.h"

#define FORMAT_NAME "ckptd"
#define FEATURE_SEVERAL_SHARDS "several_shards"
#define FEATURE_SHARD_SETS "shard_sets"
#define FEATURE_CAPTURE "capture"

/* A later version may check itself in another way, so the version is looked at before the checksum.
 * Falling back past a checkpoint that is merely newer would silently lose training. */
static ckptd_code check_version(const cJSON *root, bool is_intact, ckptd_error *error)
{
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    if (strcmp(json_text(&in, root, "format"), FORMAT_NAME) != 0) {
        json_reject(&in, "format", "\"" FORMAT_NAME "\"");
    }
    const uint64_t version = json_count(&in, root, "version");
    if (in.code == CKPTD_OK && version > MANIFEST_VERSION) {
        return error_set(error, CKPTD_ERR_UNSUPPORTED,
                         "it has format version %" PRIu64 ", and ckptd " CKPTD_VERSION
                         " reads up to %d: upgrade ckptd%s",
                         version, MANIFEST_VERSION,
                         is_intact ? ""
                                   : " (its checksum is wrong too, so it may be damaged instead)");
    }
    if (!is_intact) {
        return error_set(error, CKPTD_ERR_DAMAGED, "its checksum is wrong");
    }
    if (version == 0) {
        json_reject(&in, "version", "at least 1");
    }
    return in.code;
}

static ckptd_code read_features(const cJSON *root, manifest *parsed, ckptd_error *error)
{
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    const cJSON *features = json_array(&in, root, "features");
    const cJSON *item = NULL;
    cJSON_ArrayForEach (item, features) {
        const char *name = cJSON_IsString(item) ? item->valuestring : "?";
        if (strcmp(name, FEATURE_SHARD_SETS) == 0) {
            parsed->has_shard_sets = true;
        } else if (strcmp(name, FEATURE_SEVERAL_SHARDS) != 0 &&
                   strcmp(name, FEATURE_CAPTURE) != 0) {
            return error_set(error, CKPTD_ERR_UNSUPPORTED,
                             "it needs the feature '%s', which ckptd " CKPTD_VERSION
                             " lacks: upgrade ckptd",
                             name);
        }
    }
    return in.code;
}

static ckptd_code read_fields(const cJSON *root, manifest *parsed, ckptd_error *error)
{
    TRY(read_features(root, parsed, error));
    TRY(meta_read(root, CKPTD_ERR_DAMAGED, &parsed->memory, &parsed->meta, error));
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    parsed->version = (uint32_t)json_count(&in, root, "version");
    parsed->commit = json_count_or(&in, root, "commit", 0);
    if (json_find(root, "run") != NULL) {
        const cJSON *run = json_object(&in, root, "run");
        parsed->follows_format_1 = json_flag(&in, run, "follows_format_1");
        if (!token_parse(json_text(&in, run, "id"), &parsed->run)) {
            json_reject(&in, "id", "16 hexadecimal digits");
        }
    }
    parsed->totals = index_read_totals(&in, root);
    const cJSON *indexes = json_array(&in, root, "indexes");
    if ((uint32_t)cJSON_GetArraySize(indexes) != parsed->meta.ranks) {
        json_reject(&in, "indexes", "one per rank");
    }
    TRY(in.code);
    parsed->indexes = arena_alloc(&parsed->memory, parsed->meta.ranks * sizeof *parsed->indexes);
    if (parsed->indexes == NULL) {
        return error_no_memory(error);
    }
    file_record *record = parsed->indexes;
    const cJSON *item = NULL;
    cJSON_ArrayForEach (item, indexes) {
        *record++ = checksum_read_record(&in, item);
    }
    return in.code;
}

ckptd_code manifest_parse(const char *text, size_t length, manifest *parsed, ckptd_error *error)
{
    *parsed = (manifest){0};
    const size_t body = length - CHECKSUM_BYTES;
    const bool is_intact =
        length > CHECKSUM_BYTES && checksum_matches(text + body, hash_bytes(text, body));
    cJSON *root = NULL;
    TRY(json_parse(text, length, CKPTD_ERR_DAMAGED, &root, error));
    ckptd_code code = check_version(root, is_intact, error);
    if (code == CKPTD_OK) {
        code = read_fields(root, parsed, error);
    }
    cJSON_Delete(root);
    if (code != CKPTD_OK) {
        manifest_free(parsed);
    }
    return code;
}

ckptd_code manifest_read(store checkpoint, manifest *parsed, ckptd_error *error)
{
    *parsed = (manifest){0};
    store_object opened;
    TRY(required_file_open_any_size(checkpoint, NAME_MANIFEST, &opened, error));
    char *text = NULL;
    ckptd_code code = CKPTD_OK;
    if (opened.size_bytes > MANIFEST_MAX_BYTES) {
        error_format(error, CKPTD_ERR_DAMAGED, "it is larger than %s",
                     text_size(MANIFEST_MAX_BYTES).text);
        code = required_file_blame(&opened, error);
        goto done;
    }
    text = malloc(opened.size_bytes + 1);
    if (text == NULL) {
        code = error_no_memory(error);
        goto done;
    }
    code = store_read(&opened, text, opened.size_bytes, 0, error);
    if (code == CKPTD_OK && manifest_parse(text, opened.size_bytes, parsed, error) != CKPTD_OK) {
        code = required_file_blame(&opened, error);
    }
done:
    free(text);
    store_close(&opened);
    return code;
}

static ckptd_code gather_rank(store save, uint32_t rank, manifest *gathered, ckptd_error *error)
{
    index_summary part;
    TRY(index_summarize(save, rank, &gathered->memory, &part, error));
    if (rank == 0) {
        gathered->meta = part.meta;
        gathered->indexes = arena_alloc(&gathered->memory, part.meta.ranks * sizeof(file_record));
    }
    if (gathered->indexes == NULL) {
        return error_no_memory(error);
    }
    if (!meta_is_same_save(&part.meta, &gathered->meta)) {
        return error_set(error, CKPTD_ERR_DAMAGED, "%s/%s is of another save than rank 0's",
                         save.location, name_index(rank).text);
    }
    gathered->indexes[rank] = part.record;
    gathered->totals.tensors = size_max(gathered->totals.tensors, part.totals.tensors);
    gathered->totals.further_shards += part.totals.further_shards;
    gathered->totals.nan_tensors += part.totals.nan_tensors;
    gathered->totals.linked_bytes += part.totals.linked_bytes;
    gathered->totals.raw_bytes += part.totals.raw_bytes;
    gathered->totals.stored_bytes += part.totals.stored_bytes + part.record.size_bytes;
    return CKPTD_OK;
}

ckptd_code manifest_gather(store save, manifest *gathered, ckptd_error *error)
{
    *gathered = (manifest){.meta.ranks = 1};
    for (uint32_t rank = 0; rank < gathered->meta.ranks; rank++) {
        if (gather_rank(save, rank, gathered, error) != CKPTD_OK) {
            manifest_free(gathered);
            return error_code(error);
        }
    }
    return CKPTD_OK;
}

static void print(const manifest *root, buffer *text)
{
    json_out out = json_begin();
    json_add_text(&out, out.root, "format", FORMAT_NAME);
    json_add_count(&out, out.root, "version", MANIFEST_VERSION);
    cJSON *features = json_add_array(&out, out.root, "features");
    if (root->totals.further_shards > 0) {
        json_add_text(&out, features, NULL, FEATURE_SEVERAL_SHARDS);
    }
    if (root->has_shard_sets) {
        json_add_text(&out, features, NULL, FEATURE_SHARD_SETS);
    }
    if (root->meta.is_capture) {
        json_add_text(&out, features, NULL, FEATURE_CAPTURE);
    }
    json_add_count(&out, out.root, "commit", root->commit);
    if (root->run.text[0] != '\0') {
        cJSON *run = json_add_object(&out, out.root, "run");
        json_add_text(&out, run, "id", root->run.text);
        if (root->follows_format_1) {
            json_add_flag(&out, run, "follows_format_1", true);
        }
    }
    meta_write(&root->meta, &out, out.root);
    index_write_totals(&root->totals, &out);
    cJSON *indexes = json_add_array(&out, out.root, "indexes");
    for (uint32_t rank = 0; rank < root->meta.ranks; rank++) {
        cJSON *item = json_add_object(&out, indexes, NULL);
        json_add_count(&out, item, "size", root->indexes[rank].size_bytes);
        json_add_text(&out, item, "hash", hash_to_text(root->indexes[rank].hash).text);
    }
    checksum_end(&out, NULL, text);
}

ckptd_code manifest_publish(const folder *save, const manifest *root, ckptd_error *error)
{
    buffer text = {0};
    print(root, &text);
    file draft = FILE_CLOSED;
    ckptd_code code = CKPTD_OK;
    if (text.failed) {
        code = error_no_memory(error);
    } else if (file_create_draft(save, &draft, error) != CKPTD_OK ||
               file_write(&draft, text.data, text.size, 0, error) != CKPTD_OK ||
               file_publish(&draft, NAME_MANIFEST, error) != CKPTD_OK) {
        code = error_code(error);
    }
    file_close(&draft);
    buffer_free(&text);
    return code;
}

void manifest_free(manifest *root)
{
    arena_free(&root->memory);
    *root = (manifest){0};
}
