#include "client/lib/reader/reader.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/api/open_handles.h"
#include "client/lib/base/abi.h"
#include "common/format/side_file.h"
#include "common/interop/foreign_formats.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"
#include "common/util/thread.h"
#include "proto/message.h"

/* Even on two cores, four threads keep a cold disk busy while others decode. */
enum { MIN_THREADS = 4, MAX_THREADS = 16, STEPS_SHOWN = 10 };

static void unload(ckptd_reader *reader)
{
    reader->loaded = false;
    slot_source_close(&reader->memory);
    atomic_store(&reader->memory_bytes, 0);
    checkpoint_index_free(&reader->index);
    manifest_free(&reader->root);
    folder_close(&reader->checkpoint);
}

static _Atomic uint64_t faults_met;

uint64_t reader_faults_met(void)
{
    return atomic_load(&faults_met);
}

ckptd_code reader_explain(const ckptd_reader *reader, ckptd_error *error)
{
    const ckptd_code code = source_explain(&reader->from, reader->from.list.items[reader->position],
                                           &reader->checkpoint, error);
    atomic_fetch_add(&faults_met, code == CKPTD_ERR_DAMAGED || code == CKPTD_ERR_IO);
    return code;
}

static ckptd_code load(ckptd_reader *reader, ckptd_error *error)
{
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
    const uint32_t ranks = root->meta.ranks;
    if (checkpoint_index_load(&reader->checkpoint, root->indexes, ranks,
                              (uint32_t)(reader->options.rank % ranks), &reader->index,
                              error) != CKPTD_OK ||
        (!reader->is_one_of_many &&
         checkpoint_index_check_packs(&reader->checkpoint, &reader->index, error) != CKPTD_OK)) {
        return reader_explain(reader, error);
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
    error_format(error, CKPTD_ERR_NOT_FOUND, "%s has no checkpoint of step %" PRId64 "; it has%s",
                 reader->from.top.path, reader->options.step,
                 list->count == 0            ? " none at all"
                 : list->count > STEPS_SHOWN ? " ..."
                                             : "");
    for (size_t i = list->count - size_min(list->count, STEPS_SHOWN); i < list->count; i++) {
        error_format_suffix(error, " %" PRId64 "%s",
                            reader->loaded ? reader->info.step : list->items[i].step,
                            i + 1 < list->count ? "," : "");
    }
    if (list->count == 0) {
        foreign_formats_mention(reader->from.top.path, error);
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
    if (end == 0) {
        return options->has_step ? no_such_step(reader, error) : no_checkpoint(reader, error);
    }
    reader->position = end - 1;
    if (load(reader, error) != CKPTD_OK) {
        return move_on(reader, error);
    }
    return options->has_step && reader->info.step != options->step ? no_such_step(reader, error)
                                                                   : CKPTD_OK;
}

/* Exactly one of `path` and `run` is given. */
static ckptd_code open_on(const char *path, const folder *run, const ckptd_read_options *options,
                          bool is_one_of_many, ckptd_reader **reader, ckptd_error *error)
{
    if (reader == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "there is nowhere to store the reader");
    }
    *reader = NULL;
    ckptd_reader *made = calloc(1, sizeof *made);
    if (made == NULL) {
        return error_no_memory(error);
    }
    made->checkpoint.fd = -1;
    made->options = *options;
    made->is_for_job = run != NULL;
    made->is_one_of_many = is_one_of_many;
    const uint64_t usual_threads = size_min(size_max(thread_cpu_count(), MIN_THREADS), MAX_THREADS);
    made->options.threads =
        (uint32_t)(options->threads != 0 ? size_min(options->threads, THREAD_MAX_TEAM)
                                         : usual_threads);
    if (options->timeout_ms == 0) {
        made->options.timeout_ms = MESSAGE_USUAL_TIMEOUT_MS;
    }
    const ckptd_code code = run != NULL ? source_open_run(run, &made->from, error)
                                        : source_open(path, &made->from, error);
    if (code != CKPTD_OK || choose(made, error) != CKPTD_OK) {
        ckptd_reader_close(made);
        return error_code(error);
    }
    *reader = made;
    return CKPTD_OK;
}

ckptd_code reader_open_run(const folder *run, const ckptd_read_options *options,
                           bool is_one_of_many, ckptd_reader **reader, ckptd_error *error)
{
    return open_on(NULL, run, options, is_one_of_many, reader, error);
}

ckptd_code ckptd_reader_open(const char *path, const ckptd_read_options *options,
                             ckptd_reader **reader, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    ckptd_read_options chosen;
    TRY(abi_import(&chosen, sizeof chosen, options, "ckptd_read_options", error));
    if (path != NULL) {
        TRY(open_handles_await_saves(path, &chosen.hooks, error));
    }
    return open_on(path, NULL, &chosen, false, reader, error);
}

ckptd_code reader_check(const ckptd_reader *reader, ckptd_error *error)
{
    return reader != NULL && reader->loaded
               ? CKPTD_OK
               : error_set(error, CKPTD_ERR_CLOSED, "the reader has no checkpoint");
}

ckptd_code ckptd_reader_fall_back(ckptd_reader *reader, ckptd_error *error)
{
    if (error == NULL) {
        return CKPTD_ERR_INVALID;
    }
    TRY(reader_check(reader, error));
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

const ckptd_info *ckptd_reader_info(const ckptd_reader *reader)
{
    return reader != NULL && reader->loaded ? &reader->info : NULL;
}

size_t ckptd_reader_count(const ckptd_reader *reader)
{
    return reader != NULL && reader->loaded ? reader->index.tensors.count : 0;
}

const ckptd_entry *ckptd_reader_entry(const ckptd_reader *reader, size_t index)
{
    return index < ckptd_reader_count(reader) ? &reader->index.tensors.items[index].entry : NULL;
}

const ckptd_entry *ckptd_reader_find(const ckptd_reader *reader, const char *name)
{
    const stored_tensor *found = ckptd_reader_count(reader) > 0 && name != NULL
                                     ? checkpoint_index_find(&reader->index, name)
                                     : NULL;
    return found != NULL ? &found->entry : NULL;
}

const ckptd_file *ckptd_reader_file(const ckptd_reader *reader, size_t index)
{
    return reader != NULL && reader->loaded && index < reader->index.files.count
               ? &reader->index.files.items[index].entry
               : NULL;
}

ckptd_code ckptd_reader_read_file(ckptd_reader *reader, const char *name, void *data,
                                  ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(reader_check(reader, error));
    for (size_t i = 0; name != NULL && i < reader->index.files.count; i++) {
        const stored_file *side = &reader->index.files.items[i];
        if (strcmp(side->entry.name, name) == 0) {
            return side_file_read(&reader->checkpoint, name, &side->record, data, error) == CKPTD_OK
                       ? CKPTD_OK
                       : reader_explain(reader, error);
        }
    }
    return error_set(error, CKPTD_ERR_MISMATCH, "%s has no side file '%.200s'",
                     reader->checkpoint.path, name != NULL ? name : "");
}

void ckptd_reader_close(ckptd_reader *reader)
{
    if (reader != NULL) {
        unload(reader);
        source_close(&reader->from);
        free(reader);
    }
}
