/* ckptd_open and ckptd_close. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/lib/api/open_handles.h"
#include "client/lib/api/wait.h"
#include "client/lib/base/abi.h"
#include "client/lib/staging/device_waiter.h"
#include "common/format/names.h"
#include "common/interop/foreign_formats.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"
#include "common/util/thread.h"

enum {
    MAX_COPY_THREADS = 8, /* more do not add memory bandwidth */
    ANSWER_PATIENCE_MS = 1000,
    STUCK_DEVICE_MS = 2000
};

const char *ckptd_version(void)
{
    return CKPTD_VERSION;
}

static ckptd_code take_policy(ckptd *handle, const ckptd_options *options, ckptd_error *error)
{
    retention_policy *policy = &handle->retention;
    *policy = (retention_policy){.keep_last = options->keep_last,
                                 .keep_every = options->keep_every,
                                 .keep_best = options->keep_best,
                                 .best_metric = options->best_metric,
                                 .best_is_max = options->best_mode == CKPTD_MAX};
    TRY(meta_check_policy(policy, error));
    if (policy->best_metric != NULL) {
        snprintf(handle->best_metric, sizeof handle->best_metric, "%s", policy->best_metric);
        policy->best_metric = handle->best_metric;
    }
    return CKPTD_OK;
}

static ckptd_code take_rank(ckptd *handle, const ckptd_options *options, ckptd_error *error)
{
    handle->rank = options->rank;
    handle->ranks = options->world_size != 0 ? options->world_size : 1;
    if (handle->ranks > CKPTD_MAX_RANKS) {
        return error_set(error, CKPTD_ERR_LIMIT, "world_size is %u, and the limit is %d",
                         handle->ranks, CKPTD_MAX_RANKS);
    }
    if (handle->rank >= handle->ranks) {
        return error_set(error, CKPTD_ERR_INVALID, "there is no rank %u in a world of %u",
                         handle->rank, handle->ranks);
    }
    if ((handle->rank == 0) != (options->epoch == 0)) {
        return error_set(
            error, CKPTD_ERR_INVALID,
            "rank 0 is given no epoch, and every other rank the ckptd_epoch of rank 0's handle");
    }
    if (handle->ranks > 1 && options->on_busy == CKPTD_BUSY_SKIP) {
        return error_set(
            error, CKPTD_ERR_INVALID,
            "skipping saves is for one rank only, since ranks would choose differently");
    }
    return CKPTD_OK;
}

static ckptd_code take_options(ckptd *handle, const ckptd_options *options, ckptd_error *error)
{
    if (message_codec_name(options->codec) == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "%u is no codec", options->codec);
    }
    if ((unsigned)options->best_mode > CKPTD_MAX || (unsigned)options->on_busy > CKPTD_BUSY_SKIP ||
        (unsigned)options->on_error > CKPTD_ERROR_WARN) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "best_mode, on_busy or on_error has no known value");
    }
    TRY(take_policy(handle, options, error));
    TRY(take_rank(handle, options, error));
    handle->hooks = options->hooks;
    handle->timeout_ms = options->timeout_ms != 0 ? options->timeout_ms : MESSAGE_USUAL_TIMEOUT_MS;
    handle->on_busy = options->on_busy;
    handle->on_error = options->on_error;
    handle->codec = options->codec;
    handle->given_threads = options->threads;
    handle->threads =
        (unsigned)(options->threads != 0 ? size_min(options->threads, THREAD_MAX_TEAM)
                                         : size_min(thread_cpu_count(), MAX_COPY_THREADS));
    return launcher_init(&handle->link.daemon, options->socket_path, options->daemon_path, error);
}

static ckptd_code take_run(ckptd *handle, const char *directory, uint64_t ticket,
                           ckptd_error *error)
{
    if (foreign_formats_refuse(directory, error) != CKPTD_OK) {
        return error_suffix(error, ". To start a new run, name another folder");
    }
    TRY(folder_create(directory, &handle->run, error));
    TRY(foreign_formats_refuse_checkpoint(&handle->run, error));
    if (realpath(directory, handle->absolute_path) == NULL) {
        snprintf(handle->absolute_path, sizeof handle->absolute_path, "%s", handle->run.path);
    }
    struct stat status;
    TRY(folder_stat(&handle->run, "", &status, error));
    handle->device = status.st_dev;
    handle->inode = status.st_ino;
    TRY(open_handles_replace(directory, handle->rank, &handle->hooks, error));
    if (handle->rank != 0) {
        return epoch_join(&handle->run, ticket, handle->ranks, handle->timeout_ms, &handle->hooks,
                          &handle->era, error);
    }
    TRY(epoch_begin(&handle->run, handle->timeout_ms, &handle->hooks, &handle->era, error));
    return handle->ranks == 1 ? CKPTD_OK
                              : epoch_invite(&handle->run, &handle->era, handle->ranks, error);
}

static ckptd_code greet_daemon(ckptd *handle, ckptd_error *error)
{
    pthread_mutex_lock(&handle->mutex);
    const ckptd_code code = connection_ensure(handle, ANSWER_PATIENCE_MS, error);
    if (code != CKPTD_OK && code != CKPTD_ERR_INTERRUPTED) {
        handle_warn(handle, "%s. Restoring works without a daemon, but saving will fail",
                    error->message);
    }
    handle_unlock(handle);
    return code == CKPTD_ERR_INTERRUPTED ? code : CKPTD_OK;
}

static ckptd *create(void)
{
    ckptd *handle = calloc(1, sizeof *handle);
    if (handle != NULL) {
        handle->pid = getpid();
        handle->run.fd = handle->era.run_lock_fd = handle->era.live_fd = -1;
        handle->link.wake_fd = handle->link.talk.fd = -1;
        pthread_mutex_init(&handle->mutex, NULL);
        thread_cond_init(&handle->changed);
        background_copier_init(&handle->deferred.host);
        TAILQ_INIT(&handle->saves.unsettled);
    }
    return handle;
}

/* A thread that is inside CUDA may never come back from a stuck device. */
static bool join(const ckptd *handle, pthread_t thread, bool impatient)
{
    if (handle->stager == NULL) {
        return pthread_join(thread, NULL) == 0;
    }
    const uint64_t patience_ms =
        impatient ? STUCK_DEVICE_MS : size_min(handle->timeout_ms, UINT32_MAX);
    const struct timespec deadline =
        clock_timespec(clock_read_ns(CLOCK_REALTIME) + patience_ms * NS_PER_MS);
    return pthread_timedjoin_np(thread, NULL, &deadline) == 0 || pthread_detach(thread) != 0;
}

static void destroy(ckptd *handle)
{
    pthread_mutex_lock(&handle->mutex);
    handle->stopping = true;
    const bool finished = TAILQ_EMPTY(&handle->saves.unsettled);
    const bool impatient = !finished || device_waiter_has_strays(handle);
    pthread_cond_broadcast(&handle->changed);
    connection_wake(handle);
    handle_unlock(handle);

    background_copier_free(&handle->deferred.host);
    if (handle->link.started) {
        pthread_join(handle->link.thread, NULL);
    }
    pthread_mutex_lock(&handle->mutex);
    connection_finish(handle);
    pthread_mutex_unlock(&handle->mutex);
    epoch_end(&handle->run, &handle->era, finished && !handle->gave_way);
    folder_close(&handle->run);

    bool joined = !handle->keeper.started || join(handle, handle->keeper.thread, impatient);
    joined &= !handle->handover_started || join(handle, handle->handover_thread, impatient);
    if (!joined) {
        return; /* the device may yet write to the slots, so they and the handle are left to it */
    }
    slot_pool_finish(handle);
    cuda_stager_free(handle->stager);
    ledger_free(&handle->saves);
    pthread_mutex_lock(&handle->mutex);
    handle_unlock(handle);
    free(handle->saved_steps.items);
    free(handle->warnings.items);
    pthread_cond_destroy(&handle->changed);
    pthread_mutex_destroy(&handle->mutex);
    free(handle);
}

static ckptd_code set_up(ckptd *handle, const char *directory, const ckptd_options *given,
                         ckptd_error *error)
{
    ckptd_options options;
    TRY(abi_import(&options, sizeof options, given, "ckptd_options", error));
    TRY(take_options(handle, &options, error));
    TRY(take_run(handle, directory, options.epoch, error));
    TRY(slot_pool_start(handle, error));
    TRY(connection_start(handle, error));
    return greet_daemon(handle, error);
}

ckptd_code ckptd_open(const char *directory, const ckptd_options *options, ckptd **handle,
                      ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    if (handle == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "there is nowhere to store the handle");
    }
    *handle = NULL;
    ckptd *opened = create();
    if (opened == NULL) {
        return error_no_memory(error);
    }
    if (set_up(opened, directory, options, error) != CKPTD_OK) {
        destroy(opened);
        return error_code(error);
    }
    open_handles_add(opened);
    *handle = opened;
    return CKPTD_OK;
}

uint64_t ckptd_epoch(const ckptd *handle)
{
    return handle == NULL ? 0 : epoch_join_token(&handle->era);
}

/* The wait was cut short, and its own failure is what close returns. */
static void warn_of_losses(ckptd *handle)
{
    ckptd_error earlier;
    if (ledger_report_all(&handle->saves, &earlier) != CKPTD_OK) {
        handle_warn(handle, HOOKS_EARLIER_FAILURE ": %s", earlier.message);
    }
    const pending *each = NULL;
    TAILQ_FOREACH (each, &handle->saves.unsettled, link) {
        if (each->stage != PENDING_SENT && !each->is_removal && !each->reported) {
            handle_warn(handle,
                        "%s: step %" PRId64 " is lost: the run was closed before a daemon had it",
                        handle->run.path, each->step);
        }
    }
}

ckptd_code ckptd_close(ckptd *handle, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    if (handle == NULL || handle->pid != getpid()) {
        return CKPTD_OK;
    }
    pthread_mutex_lock(&handle->mutex);
    ckptd_code code = wait_until_settled(handle, &handle->hooks, error);
    code = code == CKPTD_OK ? device_waiter_await_strays(handle, error) : code;
    if (code == CKPTD_OK) {
        code = ledger_report_all(&handle->saves, error);
        connection_say_goodbye(handle, &handle->hooks);
    } else {
        warn_of_losses(handle);
    }
    handle_unlock(handle);
    open_handles_remove(handle);
    destroy(handle);
    return code;
}
