/* Opening lists the run, picks the checkpoint that the options ask for, and loads it: its manifest,
 * its indexes and its side files.
 *
 * If that fails, or a later read does and the caller falls back, what follows depends on the cause.
 * Damage, or NaN where a healthy one is wanted: warn, and take the next older checkpoint. Removal
 * by a writer that prunes: list the run again, and take the newest. Any other cause is final, and
 * so is every failure of a checkpoint that was asked for by step, commit or path. One rank of many
 * never falls back after a read, since the others would not. */
#include "common/reader/reader.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "common/interop/foreign_formats.h"
#include "common/store/posix.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"

enum { STEPS_SHOWN = 10 };

static _Atomic uint64_t faults_met;

uint64_t reader_faults_met(void)
{
    return atomic_load(&faults_met);
}

static void unload(ckptd_reader *reader)
{
    reader->loaded = false;
    checkpoint_reader_close(&reader->current);
    manifest_free(&reader->root);
    folder_close(&reader->checkpoint);
}

/* For the failure of a read: what looks like damage may be the checkpoint's removal. */
static ckptd_code explain(const ckptd_reader *reader, ckptd_error *error)
{
    const ckptd_code code = source_explain(&reader->from, reader->from.list.items[reader->position],
                                           &reader->checkpoint, error);
    if (code == CKPTD_ERR_DAMAGED || code == CKPTD_ERR_IO) {
        atomic_fetch_add(&faults_met, 1);
    }
    return code;
}

static ckptd_code load(ckptd_reader *reader, ckptd_error *error)
{
    assert(!reader->loaded && reader->position < reader->from.list.count);
    const catalog_item item = reader->from.list.items[reader->position];
    const manifest *root = &reader->root;
    reader->is_unhealthy = false;
    TRY(source_open_item(&reader->from, item, &reader->checkpoint, &reader->root, error));
    if (reader->options.healthy != 0 && root->totals.nan_tensors > 0) {
        reader->is_unhealthy = true;
        return error_set(error, CKPTD_ERR_NOT_FOUND, "%s has NaN in %" PRIu64 " of its tensors",
                         reader->checkpoint.path, root->totals.nan_tensors);
    }
    /* With many ranks, each opens only the packs that it reads. */
    const checkpoint_reader_options options = {.rank = reader->options.rank,
                                               .threads = reader->options.threads,
                                               .opens_packs_lazily = reader->is_one_of_many,
                                               .hooks = reader->options.hooks};
    if (checkpoint_reader_open(&reader->current, posix_store(&reader->checkpoint), root, &options,
                               error) != CKPTD_OK) {
        return explain(reader, error);
    }
    reader->info = source_describe(reader->checkpoint.path, item, root);
    reader->loaded = true;
    return CKPTD_OK;
}

static bool may_fall_back(const ckptd_reader *reader)
{
    return reader->from.is_run && !reader->options.has_step && reader->options.commit == 0;
}

static ckptd_code pass_over(ckptd_reader *reader, ckptd_error *error)
{
    if (reader->is_unhealthy) {
        reader->unhealthy_count++;
    } else if (reader->damaged_count++ == 0) {
        reader->newest_damage = *error;
    }
    if (reader->position == 0 && reader->unhealthy_count > 0) {
        return error_set(error, CKPTD_ERR_NOT_FOUND,
                         "%s has no healthy checkpoint: %zu hold NaN and %zu are damaged",
                         reader->from.top.path, reader->unhealthy_count, reader->damaged_count);
    }
    if (reader->position == 0) {
        return error_set(error, CKPTD_ERR_DAMAGED,
                         "every checkpoint in %s is damaged (%zu of them). The newest: %s",
                         reader->from.top.path, reader->damaged_count,
                         reader->newest_damage.message);
    }
    reader->position--;
    hooks_warn(&reader->options.hooks, "%s. Falling back to the older checkpoint of step %" PRId64,
               error->message, reader->from.list.items[reader->position].step);
    return CKPTD_OK;
}

static ckptd_code start_again(ckptd_reader *reader, ckptd_error *error)
{
    catalog fresh;
    ckptd_error unlisted;
    if (++reader->restarts > SOURCE_MAX_ATTEMPTS ||
        catalog_list(&reader->from.top, &fresh, &unlisted) != CKPTD_OK) {
        return error_code(error);
    }
    if (fresh.count == 0) {
        catalog_free(&fresh);
        return error_code(error);
    }
    catalog_free(&reader->from.list);
    reader->from.list = fresh;
    reader->position = fresh.count - 1;
    reader->damaged_count = reader->unhealthy_count = 0;
    return CKPTD_OK;
}

/* Given the failure of the checkpoint at hand, loads the next one that will load. */
static ckptd_code move_on(ckptd_reader *reader, ckptd_error *error)
{
    do {
        unload(reader);
        if (may_fall_back(reader) && (error->code == CKPTD_ERR_DAMAGED || reader->is_unhealthy)) {
            TRY(pass_over(reader, error));
        } else if (may_fall_back(reader) && error->code == CKPTD_ERR_NOT_FOUND) {
            TRY(start_again(reader, error));
        } else {
            return error_code(error);
        }
    } while (load(reader, error) != CKPTD_OK);
    return CKPTD_OK;
}

static ckptd_code no_such_step(const ckptd_reader *reader, ckptd_error *error)
{
    const catalog *list = &reader->from.list;
    error_format(error, CKPTD_ERR_NOT_FOUND, "%s has no checkpoint of step %" PRId64 "; it has",
                 reader->from.top.path, reader->options.step);
    if (list->count == 0) {
        error_format_suffix(error, " none at all");
        foreign_formats_mention(reader->from.top.path, error);
    } else if (list->count > STEPS_SHOWN) {
        error_format_suffix(error, " ...");
    }
    for (size_t i = list->count - size_min(list->count, STEPS_SHOWN); i < list->count; i++) {
        error_format_suffix(error, " %" PRId64 "%s",
                            reader->loaded ? reader->info.step : list->items[i].step,
                            i + 1 < list->count ? "," : "");
    }
    return error_code(error);
}

/* A job takes this code for a fresh start, and shows no message. So it is warned as well. */
static ckptd_code no_checkpoint(const ckptd_reader *reader, ckptd_error *error)
{
    const char *path = reader->from.top.path;
    error_format(error, CKPTD_ERR_EMPTY, "%s has no ckptd checkpoint", path);
    if (!foreign_formats_mention(path, error)) {
        return error_set(error, CKPTD_ERR_EMPTY, "nothing was saved in %s yet", path);
    }
    if (reader->is_for_job) {
        hooks_warn(&reader->options.hooks, "%s", error->message);
    }
    return error_code(error);
}

/* Another rank has seen it, so it is there, though this node may be slow to show it. */
static ckptd_code choose_commit(ckptd_reader *reader, ckptd_error *error)
{
    catalog *list = &reader->from.list;
    const ckptd_read_options *options = &reader->options;
    for (const uint64_t began_ms = clock_ms();; clock_sleep_ms(HOOKS_POLL_MS)) {
        for (reader->position = list->count; reader->position-- > 0;) {
            if (list->items[reader->position].commit == options->commit) {
                return load(reader, error);
            }
        }
        if (!reader->is_one_of_many || clock_ms() - began_ms >= options->timeout_ms) {
            return error_set(error, CKPTD_ERR_NOT_FOUND,
                             "%s shows no checkpoint with the commit number %" PRIu64,
                             reader->from.top.path, options->commit);
        }
        TRY(hooks_check(&options->hooks, error));
        catalog_free(list);
        TRY(catalog_list(&reader->from.top, list, error));
    }
}

static ckptd_code choose(ckptd_reader *reader, ckptd_error *error)
{
    const catalog *list = &reader->from.list;
    const ckptd_read_options *options = &reader->options;
    if (options->commit != 0) {
        return choose_commit(reader, error);
    }
    size_t end = list->count;
    while (options->before_commit != 0 && end > 0 &&
           list->items[end - 1].commit >= options->before_commit) {
        end--;
    }
    if (end == 0 && options->before_commit != 0) {
        return error_set(error, CKPTD_ERR_DAMAGED,
                         "every checkpoint in %s is damaged: there is none before commit %" PRIu64,
                         reader->from.top.path, options->before_commit);
    }
    while (reader->from.is_run && options->has_step && end > 0 &&
           list->items[end - 1].step != options->step) {
        end--;
    }
    if (end == 0 && options->has_step) {
        return no_such_step(reader, error);
    }
    if (end == 0) {
        return no_checkpoint(reader, error);
    }
    reader->position = end - 1;
    if (load(reader, error) != CKPTD_OK) {
        return move_on(reader, error);
    }
    if (options->has_step && reader->info.step != options->step) {
        return no_such_step(reader, error);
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
    if (source_open(path, &(*reader)->from, error) != CKPTD_OK ||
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

ckptd_code reader_verify(ckptd_reader *reader, ckptd_error *error)
{
    assert(reader->loaded);
    if (checkpoint_reader_verify(&reader->current, error) != CKPTD_OK) {
        return explain(reader, error);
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
    if (may_fall_back(reader) && error->code == CKPTD_ERR_NOT_FOUND) {
        hooks_warn(&reader->options.hooks, "%s. Reading the latest checkpoint instead",
                   error->message);
    }
    return move_on(reader, error);
}
