/* Opening lists the run, picks the checkpoint that the options ask for, and loads it: its manifest,
 * its indexes and its side files.
 *
 * If that fails, or a later read does and the caller falls back, what follows depends on the cause.
 * Damage, or NaN where a healthy one is wanted: warn, and take the next older checkpoint. Removal
 * by a writer that prunes: list the run again, or follow the path again, and choose anew. Any other
 * cause is final, and so is damage to a checkpoint that was asked for by step, commit or path. One
 * rank of many never falls back after a read, since the others would not.
 *
 * Damage is recorded in the run. Beyond that, and a verification that clears such a record, a
 * reader writes nothing. */
#include "common/reader/reader.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "common/interop/foreign_formats.h"
#include "common/repo/integrity/damage.h"
#include "common/store/posix.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"

/* How often a reader starts again because a writer pruned what it had chosen. */
enum { MAX_RESTARTS = 100 };

static void unload(ckptd_reader *reader)
{
    reader->loaded = false;
    checkpoint_reader_close(&reader->current);
    folder_close(&reader->checkpoint);
    lone_file_close(reader->file);
    reader->file = NULL;
}

/* Opens the run that holds the checkpoint at hand, and gives the checkpoint's name there. */
static bool open_home(const ckptd_reader *reader, folder *run, entry_name *name)
{
    const source *from = &reader->from;
    ckptd_error ignored;
    if (reader->item->is_file) {
        return false;
    }
    if (!from->is_run) {
        return damage_open_run_of(from->top.path, run, name, &ignored) == CKPTD_OK;
    }
    *name = name_entry(reader->item->name);
    return folder_reopen(&from->top, run, &ignored) == CKPTD_OK;
}

static void record_damage(const ckptd_reader *reader)
{
    const checkpoint_reader *current = &reader->current;
    damage_suspects packs = {0};
    for (size_t i = 0; i < current->index.packs.count; i++) {
        const stored_pack *pack = &current->index.packs.items[i];
        if (atomic_exchange(&current->failed_packs[i], false) &&
            !array_push(&packs, name_entry(pack->name))) {
            break;
        }
    }
    folder run;
    entry_name name;
    if (open_home(reader, &run, &name)) {
        damage_investigate(&run, name.text, &packs);
        folder_close(&run);
    }
    free(packs.items);
}

/* For the failure of a read: what looks like damage may be the checkpoint's removal. */
static ckptd_code explain(const ckptd_reader *reader, ckptd_error *error)
{
    const ckptd_code code = source_explain(&reader->from, reader->item, &reader->checkpoint, error);
    if (code == CKPTD_ERR_DAMAGED || code == CKPTD_ERR_IO) {
        record_damage(reader);
    }
    return code;
}

static ckptd_code open_item(ckptd_reader *reader, store *objects, ckptd_error *error)
{
    if (reader->item->is_file) {
        TRY(source_open_file(&reader->from, reader->item, &reader->checkpoint, &reader->file,
                             error));
        *objects = lone_file_store(reader->file);
        return CKPTD_OK;
    }
    const ckptd_code code =
        source_open_item(&reader->from, reader->item, &reader->checkpoint, error);
    if (code == CKPTD_ERR_DAMAGED) {
        record_damage(reader);
    }
    TRY(code);
    *objects = posix_store(&reader->checkpoint);
    return CKPTD_OK;
}

static ckptd_code load(ckptd_reader *reader, ckptd_error *error)
{
    assert(!reader->loaded && reader->item != NULL);
    const manifest *root = &reader->item->root;
    reader->is_unhealthy = false;
    store objects;
    TRY(open_item(reader, &objects, error));
    if (reader->options.healthy != 0 && root->totals.nan_tensors > 0) {
        reader->is_unhealthy = true;
        return error_set(error, CKPTD_ERR_NOT_FOUND, "%s has NaN in %" PRIu64 " of its tensors",
                         reader->checkpoint.path, root->totals.nan_tensors);
    }
    /* With many ranks, each opens only the packs that it reads. So does the reader of one capture,
     * since people delete its optimizer to make room, and still want its weights. */
    const bool is_lazy = reader->is_one_of_many ||
                         (root->meta.is_capture && reader->item->membership == CKPTD_ALONE);
    const checkpoint_reader_options options = {.rank = reader->options.rank,
                                               .threads = reader->options.threads,
                                               .opens_packs_lazily = is_lazy,
                                               .hooks = reader->options.hooks};
    if (checkpoint_reader_open(&reader->current, objects, root, &options, error) != CKPTD_OK) {
        return explain(reader, error);
    }
    reader->info = source_describe(reader->checkpoint.path, reader->item);
    reader->loaded = true;
    return CKPTD_OK;
}

static bool may_fall_back(const ckptd_reader *reader)
{
    return reader->from.is_run && !reader->options.has_step && reader->options.commit == 0;
}

/* A job takes this code for a fresh start, and shows no message. So it is warned as well. */
static ckptd_code no_checkpoint(const ckptd_reader *reader, ckptd_error *error)
{
    const char *path = reader->from.top.path;
    if (selection_note_others(&reader->from, NULL, error)) {
        error_format_suffix(error, ". It has no other checkpoint");
    } else {
        error_format(error, CKPTD_ERR_EMPTY, "%s has no ckptd checkpoint", path);
        if (!foreign_formats_mention(path, error)) {
            return error_set(error, CKPTD_ERR_EMPTY, "nothing was saved in %s yet", path);
        }
    }
    if (reader->is_for_job) {
        hooks_warn(&reader->options.hooks, "%s", error->message);
    }
    return error_code(error);
}

static ckptd_code explain_absence(const ckptd_reader *reader, ckptd_error *error)
{
    const ckptd_read_options *options = &reader->options;
    const char *path = reader->from.top.path;
    if (reader->unhealthy_count > 0) {
        return error_set(error, CKPTD_ERR_NOT_FOUND,
                         "%s has no healthy checkpoint: %zu hold NaN and %zu are damaged", path,
                         reader->unhealthy_count, reader->damaged_count);
    }
    if (reader->damaged_count > 0) {
        return error_set(error, CKPTD_ERR_DAMAGED,
                         "every checkpoint in %s is damaged (%zu of them). The newest: %s", path,
                         reader->damaged_count, reader->newest_damage.message);
    }
    if (options->commit != 0) {
        return error_set(error, CKPTD_ERR_NOT_FOUND,
                         "%s shows no checkpoint with the commit number %" PRIu64, path,
                         options->commit);
    }
    if (options->before_commit != 0) {
        return error_set(error, CKPTD_ERR_DAMAGED,
                         "every checkpoint in %s is damaged: there is none before commit %" PRIu64,
                         path, options->before_commit);
    }
    if (options->has_step) {
        return selection_no_such_step(&reader->from, options->step, error);
    }
    return no_checkpoint(reader, error);
}

static ckptd_code select_next(ckptd_reader *reader, ckptd_error *error)
{
    reader->item = selection_find(&reader->from, &reader->options, &reader->rejected);
    return reader->item != NULL ? CKPTD_OK : explain_absence(reader, error);
}

static ckptd_code pass_over(ckptd_reader *reader, ckptd_error *error)
{
    if (reader->is_unhealthy) {
        reader->unhealthy_count++;
    } else if (reader->damaged_count++ == 0) {
        reader->newest_damage = *error;
    }
    const rejected_item rejected = {reader->item->commit, name_entry(reader->item->name)};
    if (!array_push(&reader->rejected, rejected)) {
        return error_no_memory(error);
    }
    TRY(select_next(reader, error));
    if (reader->item->commit == rejected.commit && reader->item->duplicate_of != NULL) {
        hooks_warn(&reader->options.hooks, "%s. Reading its copy '%s' instead", error->message,
                   reader->item->name);
    } else {
        hooks_warn(&reader->options.hooks,
                   "%s. Falling back to the older checkpoint of step %" PRId64, error->message,
                   reader->item->step);
    }
    return CKPTD_OK;
}

/* If nothing else is to be had, the error stays the removal. */
static ckptd_code start_again(ckptd_reader *reader, ckptd_error *error)
{
    ckptd_error ignored;
    reader->item = NULL;
    if (++reader->restarts <= MAX_RESTARTS && source_refresh(&reader->from, &ignored) == CKPTD_OK) {
        reader->item = selection_find(&reader->from, &reader->options, &reader->rejected);
    }
    return reader->item != NULL ? CKPTD_OK : error_code(error);
}

/* Given the failure of the checkpoint at hand, loads the next one that will load. */
static ckptd_code move_on(ckptd_reader *reader, ckptd_error *error)
{
    do {
        unload(reader);
        if (may_fall_back(reader) && (error->code == CKPTD_ERR_DAMAGED || reader->is_unhealthy)) {
            TRY(pass_over(reader, error));
        } else if (error->code == CKPTD_ERR_NOT_FOUND && !reader->is_unhealthy) {
            TRY(start_again(reader, error));
        } else {
            return error_code(error);
        }
    } while (load(reader, error) != CKPTD_OK);
    return CKPTD_OK;
}

/* Another rank has seen that commit, so it is there, though this node may be slow to show it. If a
 * later one shows, it has been pruned instead. */
static ckptd_code await_commit(ckptd_reader *reader, ckptd_error *error)
{
    source *from = &reader->from;
    const ckptd_read_options *options = &reader->options;
    const uint64_t began_ms = clock_ms();
    while (selection_find(from, options, &reader->rejected) == NULL &&
           clock_ms() - began_ms < options->timeout_ms) {
        const catalog_item *newest =
            selection_find(from, &(ckptd_read_options){0}, &reader->rejected);
        if (newest != NULL && newest->commit > options->commit) {
            break;
        }
        TRY(hooks_check(&options->hooks, error));
        clock_sleep_ms(HOOKS_POLL_MS);
        TRY(source_refresh(from, error));
    }
    return CKPTD_OK;
}

static ckptd_code choose(ckptd_reader *reader, ckptd_error *error)
{
    if (reader->is_one_of_many && reader->options.commit != 0) {
        TRY(await_commit(reader, error));
    }
    TRY(select_next(reader, error));
    if (load(reader, error) != CKPTD_OK) {
        TRY(move_on(reader, error));
    }
    ckptd_error note;
    if (may_fall_back(reader) && selection_note_others(&reader->from, reader->item, &note)) {
        hooks_warn(&reader->options.hooks, "%s. Reading '%s', of step %" PRId64, note.message,
                   reader->item->name, reader->item->step);
    }
    if (may_fall_back(reader) && reader->rejected.count == 0 &&
        selection_has_lost_name(&reader->from, reader->item)) {
        hooks_warn(
            &reader->options.hooks,
            "the latest checkpoint is %s, which was saved as '%s' and no longer has that name. "
            "If you meant to roll back past it, delete it too",
            reader->checkpoint.path, reader->item->root.meta.name);
    }
    return CKPTD_OK;
}

static ckptd_code create(const ckptd_read_options *options, ckptd_reader **reader,
                         ckptd_error *error)
{
    if (reader == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "there is nowhere to store the reader");
    }
    *reader = calloc(1, sizeof **reader);
    if (*reader == NULL) {
        return error_no_memory(error);
    }
    (*reader)->checkpoint.fd = -1;
    (*reader)->options = *options;
    return CKPTD_OK;
}

static ckptd_code discard(ckptd_reader **reader, const ckptd_error *error)
{
    reader_close(*reader);
    *reader = NULL;
    return error_code(error);
}

ckptd_code reader_open(const char *path, const ckptd_read_options *options, ckptd_reader **reader,
                       ckptd_error *error)
{
    TRY(create(options, reader, error));
    (*reader)->is_one_of_many = options->world_size > 1;
    if (source_open_to_read(path, &(*reader)->from, error) != CKPTD_OK ||
        choose(*reader, error) != CKPTD_OK) {
        return discard(reader, error);
    }
    return CKPTD_OK;
}

ckptd_code reader_open_run(const folder *run, const ckptd_read_options *options,
                           bool is_one_of_many, ckptd_reader **reader, ckptd_error *error)
{
    TRY(create(options, reader, error));
    (*reader)->is_for_job = true;
    (*reader)->is_one_of_many = is_one_of_many;
    if (source_open_run(run, &(*reader)->from, error) != CKPTD_OK ||
        choose(*reader, error) != CKPTD_OK) {
        return discard(reader, error);
    }
    return CKPTD_OK;
}

void reader_close(ckptd_reader *reader)
{
    if (reader != NULL) {
        unload(reader);
        source_close(&reader->from);
        free(reader->rejected.items);
        free(reader);
    }
}

size_t reader_count(const ckptd_reader *reader)
{
    assert(reader->loaded);
    return reader->current.index.tensors.count;
}

const ckptd_entry *reader_entry(const ckptd_reader *reader, size_t index)
{
    if (index >= reader_count(reader)) {
        return NULL;
    }
    return &reader->current.index.tensors.items[index].entry;
}

const ckptd_entry *reader_find(const ckptd_reader *reader, const char *name)
{
    assert(reader->loaded);
    const stored_tensor *found = checkpoint_index_find(&reader->current.index, name);
    return found != NULL ? &found->entry : NULL;
}

const ckptd_file *reader_file(const ckptd_reader *reader, size_t index)
{
    assert(reader->loaded);
    if (index >= reader->current.index.files.count) {
        return NULL;
    }
    return &reader->current.index.files.items[index].entry;
}

ckptd_code reader_read(ckptd_reader *reader, const ckptd_tensor *tensors, size_t count,
                       const device_upload *upload, ckptd_error *error)
{
    assert(reader->loaded);
    const ckptd_code code = checkpoint_reader_read(&reader->current, tensors, count, upload, error);
    reader->wrote_targets |= reader->current.counters.wrote_targets;
    if (code != CKPTD_OK) {
        return explain(reader, error);
    }
    return CKPTD_OK;
}

ckptd_code reader_read_file(ckptd_reader *reader, const char *name, void *data, ckptd_error *error)
{
    assert(reader->loaded);
    if (checkpoint_reader_read_file(&reader->current, name, data, error) != CKPTD_OK) {
        return explain(reader, error);
    }
    return CKPTD_OK;
}

ckptd_code reader_read_opaque(ckptd_reader *reader, const ckptd_entry *entry, char **bytes,
                              ckptd_error *error)
{
    ckptd_tensor whole = CKPTD_TENSOR_INIT;
    whole.name = entry->name;
    whole.ndim = entry->ndim;
    whole.shape = entry->shape;
    whole.size_bytes = entry->size_bytes;
    whole.data = calloc(1, entry->size_bytes + 1);
    if (whole.data == NULL) {
        return error_no_memory(error);
    }
    if (reader_read(reader, &whole, 1, NULL, error) != CKPTD_OK) {
        free(whole.data);
        return error_code(error);
    }
    *bytes = whole.data;
    return CKPTD_OK;
}

bool reader_is_named_by_views(const ckptd_reader *reader, const ckptd_entry *entry)
{
    return stock_file_is_bare_storage(entry) &&
           checkpoint_index_find(&reader->current.index, entry->name)->is_viewed;
}

const stored_pack *reader_captured_file(const ckptd_reader *reader, size_t index)
{
    assert(reader->loaded);
    if (reader->info.kind != CKPTD_CAPTURED || index >= reader->current.index.packs.count) {
        return NULL;
    }
    return &reader->current.index.packs.items[index];
}

ckptd_code reader_pass_file(ckptd_reader *reader, const char *path, const file_pass *pass,
                            ckptd_error *error)
{
    assert(reader->loaded);
    const file_record *record = checkpoint_index_find_file(&reader->current.index, path);
    assert(record != NULL);
    if (required_file_check(reader->current.checkpoint, path, record, pass, error) != CKPTD_OK) {
        return explain(reader, error);
    }
    return CKPTD_OK;
}

ckptd_code reader_verify(ckptd_reader *reader, ckptd_error *error)
{
    assert(reader->loaded);
    if (checkpoint_reader_verify(&reader->current, error) != CKPTD_OK) {
        return explain(reader, error);
    }
    folder run;
    entry_name name;
    if (open_home(reader, &run, &name)) {
        damage_reconsider(&run, name.text);
        folder_close(&run);
    }
    return CKPTD_OK;
}

ckptd_code reader_fall_back(ckptd_reader *reader, ckptd_error *error)
{
    assert(reader->loaded);
    if (reader->is_one_of_many) {
        unload(reader);
        return error_code(error);
    }
    const ckptd_error cause = *error;
    TRY(move_on(reader, error));
    if (cause.code == CKPTD_ERR_NOT_FOUND) {
        hooks_warn(&reader->options.hooks, "%s. Reading %s instead", cause.message,
                   may_fall_back(reader) ? "the latest checkpoint" : "what has taken its place");
    }
    return CKPTD_OK;
}
