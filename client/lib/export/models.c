#include "client/lib/export/models.h"

#include <stdlib.h>
#include <string.h>

#include "client/lib/export/pretrained.h"
#include "common/interop/key_path.h"
#include "common/reader/reader.h"
#include "common/util/size.h"

#define RECORDS_ENTRY "%models"

/* Guessing stops at MAX_MODELS, which is more than a message can list. */
enum { MAX_MODELS = 256, MODELS_SHOWN = 20 };

/* Levels of a name, by which a checkpoint with no records shows what its tensors are. */
static const char *const model_levels[] = {"model",  "state_dict", "model_state_dict",
                                           "module", "params",     NULL};
static const char *const weight_levels[] = {"weight", "bias", NULL};
static const char *const optimizer_levels[] = {
    "opt",  "optim",  "optimizer", "optimizers", "optimizer_states", "optimizer_state_dict",
    "adam", "master", "exp_avg",   "exp_avg_sq", "momentum_buffer",  NULL};

bool models_is_tensor(const ckptd_entry *entry)
{
    return entry->dtype != CKPTD_BYTES && strstr(entry->name, "%metadata/") == NULL &&
           !stock_file_is_bare_storage(entry);
}

static ckptd_code parse_records(ckptd_reader *reader, const ckptd_entry *entry, cJSON **document,
                                ckptd_error *error)
{
    char *text = NULL;
    TRY(reader_read_opaque(reader, entry, &text, error));
    const ckptd_code code =
        json_parse_large(text, entry->size_bytes, CKPTD_ERR_UNSUPPORTED, document, error);
    free(text);
    return code;
}

static ckptd_code add_recorded(ckptd_reader *reader, models *found, ckptd_error *error)
{
    const ckptd_entry *entry = reader_find(reader, RECORDS_ENTRY);
    if (entry == NULL || entry->dtype != CKPTD_BYTES) {
        return CKPTD_OK;
    }
    TRY(parse_records(reader, entry, &found->document, error));
    json_in in = {.bad_code = CKPTD_ERR_UNSUPPORTED, .error = error};
    const cJSON *records = json_array(&in, found->document, "models");
    const cJSON *record = NULL;
    cJSON_ArrayForEach (record, records) {
        const model next = {json_text(&in, record, "key"), record, json_flag(&in, record, "part"),
                            NULL};
        if (!array_push(&found->list, next)) {
            return error_no_memory(error);
        }
    }
    return in.code;
}

static bool is_listed(const models *found, const char *key)
{
    for (size_t i = 0; i < found->list.count; i++) {
        if (strcmp(found->list.items[i].key, key) == 0) {
            return true;
        }
    }
    return false;
}

static ckptd_code add_pretrained(const ckptd_reader *reader, models *found, ckptd_error *error)
{
    const stored_pack *each = NULL;
    for (size_t i = 0; (each = reader_captured_file(reader, i)) != NULL; i++) {
        if (each->format != CKPTD_NO_FORMAT && pretrained_is_weights(reader, each->name) &&
            !is_listed(found, each->key) &&
            !array_push(&found->list, ((model){.key = each->key, .pretrained = each->name}))) {
            return error_no_memory(error);
        }
    }
    return CKPTD_OK;
}

static bool is_guessed(const model *one)
{
    return one->record == NULL && one->pretrained == NULL;
}

static const model *outermost_above(const models *found, const char *name)
{
    for (size_t i = 0; i < found->list.count; i++) {
        const model *each = &found->list.items[i];
        const char *rest = key_below(each->key, name);
        /* The tensors of "model.ema" are not those of "model". */
        if (!each->is_part && rest != NULL && (rest == name || rest[-1] == '/')) {
            return each;
        }
    }
    return NULL;
}

static bool is_one_of(const char *level, size_t length, const char *const *words)
{
    for (; *words != NULL; words++) {
        if (strlen(*words) == length && strncmp(level, *words, length) == 0) {
            return true;
        }
    }
    return false;
}

static bool may_be_weights(const ckptd_entry *entry)
{
    for (const char *level = entry->name; *level != '\0';) {
        const size_t length = strcspn(level, "/");
        if (is_one_of(level, length, optimizer_levels)) {
            return false;
        }
        level += length + (level[length] == '/');
    }
    return models_is_tensor(entry) && entry->dtype >= CKPTD_FLOAT16 && entry->ndim > 0;
}

/* Each guess gives the length of the key of the model that holds the tensor, or SIZE_MAX. */
static size_t guess_by_convention(const char *name)
{
    size_t key_length = SIZE_MAX;
    const char *level = name;
    for (const char *end = NULL; (end = strchr(level, '/')) != NULL; level = end + 1) {
        if (is_one_of(level, (size_t)(end - level), model_levels)) {
            key_length = (size_t)(end - name);
        } else if (key_length != SIZE_MAX) {
            break;
        }
    }
    const char *dot = strrchr(level, '.');
    if (key_length == SIZE_MAX && dot != NULL &&
        is_one_of(dot + 1, strlen(dot + 1), weight_levels)) {
        return level == name ? 0 : (size_t)(level - name) - 1;
    }
    return key_length;
}

static size_t guess_by_top_level(const char *name)
{
    return strchr(name, '/') != NULL ? strcspn(name, "/") : 0;
}

static ckptd_code add_guessed(const ckptd_reader *reader, size_t (*guess)(const char *name),
                              models *found, ckptd_error *error)
{
    for (size_t i = 0; i < reader_count(reader) && found->list.count < MAX_MODELS; i++) {
        const ckptd_entry *entry = reader_entry(reader, i);
        const size_t length = may_be_weights(entry) ? guess(entry->name) : SIZE_MAX;
        const model *known = length != SIZE_MAX ? outermost_above(found, entry->name) : NULL;
        if (length == SIZE_MAX ||
            (known != NULL && (!is_guessed(known) || strlen(known->key) == length))) {
            continue;
        }
        char *key = arena_strdup(&found->keys, entry->name);
        if (key == NULL) {
            return error_no_memory(error);
        }
        key[length] = '\0';
        if (!is_listed(found, key) && !array_push(&found->list, (model){.key = key})) {
            return error_no_memory(error);
        }
    }
    return CKPTD_OK;
}

ckptd_code models_find(ckptd_reader *reader, models *found, ckptd_error *error)
{
    TRY(add_recorded(reader, found, error));
    TRY(add_pretrained(reader, found, error));
    TRY(add_guessed(reader, guess_by_convention, found, error));
    if (found->list.count > 0) {
        return CKPTD_OK;
    }
    return add_guessed(reader, guess_by_top_level, found, error);
}

void models_free(models *found)
{
    free(found->list.items);
    cJSON_Delete(found->document);
    arena_free(&found->keys);
}

static ckptd_code list_candidates(const models *found, ckptd_error *error)
{
    error_format_suffix(error, found->list.count > 0 ? "; give one of these as the key:"
                                                     : "; give the key path of its weights, or an "
                                                       "empty key for all its tensors");
    for (size_t i = 0; i < size_min(found->list.count, MODELS_SHOWN); i++) {
        error_format_suffix(error, "%s '%.200s'", i > 0 ? "," : "", found->list.items[i].key);
    }
    return error_suffix(error, "%s", found->list.count > MODELS_SHOWN ? ", ..." : "");
}

/* Counts the whole models below a key, and gives one of them. */
static size_t count_below(const models *found, const char *key, bool skips_guessed,
                          const model **one)
{
    size_t count = 0;
    for (size_t i = 0; i < found->list.count; i++) {
        const model *each = &found->list.items[i];
        if (!each->is_part && !(skips_guessed && is_guessed(each)) &&
            key_below(key, each->key) != NULL) {
            *one = each;
            count++;
        }
    }
    return count;
}

/* The model that from_pretrained would load from a captured folder, or NULL. */
static const model *find_outermost_pretrained(const models *found)
{
    const model *outermost = NULL;
    for (size_t i = 0; i < found->list.count; i++) {
        const model *each = &found->list.items[i];
        if (each->pretrained != NULL && strchr(each->pretrained, '/') == NULL) {
            if (outermost != NULL) {
                return NULL;
            }
            outermost = each;
        }
    }
    return outermost;
}

/* That one or the only one; else NULL. */
static const model *find_default(const models *found)
{
    const model *one = NULL;
    return count_below(found, "", false, &one) == 1 ? one : find_outermost_pretrained(found);
}

static bool has_tensors(const ckptd_reader *reader, const char *key)
{
    for (size_t i = 0; i < reader_count(reader); i++) {
        const ckptd_entry *entry = reader_entry(reader, i);
        if (models_is_tensor(entry) && key_below(key, entry->name) != NULL) {
            return true;
        }
    }
    return false;
}

static choice choice_at(const models *found, const char *key)
{
    choice chosen = {.key = key};
    const model *one = NULL;
    for (size_t i = 0; i < found->list.count; i++) {
        const model *each = &found->list.items[i];
        const bool is_it = key_equal(each->key, key);
        if (is_it) {
            chosen.record = each->record;
            chosen.pretrained = each->pretrained;
        }
        if (!each->is_part && (is_it || (!chosen.whole && key_below(each->key, key) != NULL))) {
            chosen.whole = each;
        }
    }
    chosen.owns_files = chosen.whole != NULL ? key_equal(chosen.whole->key, key)
                                             : count_below(found, "", false, &one) == 0;
    return chosen;
}

static ckptd_code choose_by_key(models *found, const ckptd_reader *reader, const char *key,
                                choice *chosen, ckptd_error *error)
{
    const char *path = reader->info.path;
    const model *one = NULL;
    *chosen = choice_at(found, key);
    const size_t inside = chosen->whole || key[0] == '\0' ? 0 : count_below(found, key, true, &one);
    if (inside > 1) {
        error_format(error, CKPTD_ERR_INVALID, "'%.200s' in %s holds %zu models", key, path,
                     inside);
        return list_candidates(found, error);
    }
    if (inside == 1) {
        *chosen = choice_at(found, one->key);
    } else if (!has_tensors(reader, key) && (one = find_default(found)) != NULL) {
        /* In ckptd's own format, the Trainer keeps an adapter under "model" too. */
        const char *submodule = one->pretrained != NULL && strcmp(key, "model") == 0
                                    ? one->key
                                    : key_join(&found->keys, one->key, key);
        if (submodule == NULL) {
            return error_no_memory(error);
        }
        *chosen = choice_at(found, submodule);
    }
    if (!has_tensors(reader, chosen->key)) {
        error_format(error, CKPTD_ERR_NOT_FOUND, "%s has no tensor below '%.200s'", path, key);
        return list_candidates(found, error);
    }
    return CKPTD_OK;
}

ckptd_code models_choose(models *found, const ckptd_reader *reader, const char *key, choice *chosen,
                         ckptd_error *error)
{
    if (key != NULL) {
        char *trimmed = arena_strdup(&found->keys, key);
        if (trimmed == NULL) {
            return error_no_memory(error);
        }
        for (size_t end = strlen(key); end > 0 && strchr("/.", key[end - 1]) != NULL; end--) {
            trimmed[end - 1] = '\0';
        }
        return choose_by_key(found, reader, trimmed, chosen, error);
    }
    const model *one = find_default(found);
    if (one == NULL) {
        const size_t count = count_below(found, "", false, &one);
        error_format(error, CKPTD_ERR_INVALID, "%s holds %s", reader->info.path,
                     count == 0 ? "nothing that looks like a model" : "several models");
        return list_candidates(found, error);
    }
    *chosen = choice_at(found, one->key);
    return CKPTD_OK;
}
