/* ckptd_open and ckptd_close. Opening checks the options, makes the directory, has an older handle
 * of this process give way, enters an epoch, starts the threads and greets the daemon. Closing
 * waits for the saves, and leaves the daemon.
 *
 * When something fails:
 * - No daemon can be had. The run opens with a warning, since restoring needs none.
 * - The wait in close times out or is interrupted. It warns of each save that is lost, and frees
 *   the handle all the same. */
#include <unistd.h>

#include "client/lib/api/open_handles.h"
#include "client/lib/api/wait.h"
#include "client/lib/base/abi.h"
#include "common/util/hooks.h"

enum { ANSWER_PATIENCE_MS = 1000 };

const char *ckptd_version(void)
{
    return CKPTD_VERSION;
}

static ckptd_code greet_daemon(ckptd *handle, ckptd_error *error)
{
    sync_lock(&handle->sync);
    ckptd_code code = daemon_sync_ensure(&handle->daemon, ANSWER_PATIENCE_MS, error);
    if (code != CKPTD_OK && code != CKPTD_ERR_INTERRUPTED) {
        sync_warn(&handle->sync, "%s. Restoring works without a daemon, but saving will fail",
                  error->message);
        code = CKPTD_OK;
    }
    sync_unlock_and_warn(&handle->sync);
    return code;
}

static ckptd_code enter_run(ckptd *handle, const char *directory, const ckptd_options *options,
                            ckptd_error *error)
{
    const handle_config *config = &handle->config;
    TRY(open_run_make_folder(&handle->run, directory, config->rank, error));
    TRY(open_handles_replace(directory, config->rank, &config->hooks, error));
    return open_run_enter_epoch(&handle->run, config, options->epoch, error);
}

static ckptd_code enter_no_run(ckptd *handle, const char *title, const ckptd_options *options,
                               ckptd_error *error)
{
    (void)options;
    if (title == NULL || handle->config.ranks > 1 ||
        meta_policy_prunes(&handle->config.retention)) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "lone files need a title, and have neither ranks nor retention");
    }
    return open_run_for_files(&handle->run, title, error);
}

typedef ckptd_code enter_function(ckptd *handle, const char *path, const ckptd_options *options,
                                  ckptd_error *error);

static ckptd_code set_up(ckptd *handle, enter_function *enter, const char *path,
                         const ckptd_options *given, ckptd_error *error)
{
    ckptd_options options;
    TRY(abi_import(&options, sizeof options, given, "ckptd_options", error));
    TRY(config_from_options(&handle->config, &options, error));
    TRY(daemon_sync_locate(&handle->daemon, options.socket_path, options.daemon_path, error));
    TRY(enter(handle, path, &options, error));
    TRY(handle_start(handle, error));
    return greet_daemon(handle, error);
}

static ckptd_code open_handle(enter_function *enter, const char *path, const ckptd_options *options,
                              ckptd **handle, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    if (handle == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "there is nowhere to store the handle");
    }
    *handle = NULL;
    ckptd *opened = handle_create();
    if (opened == NULL) {
        return error_no_memory(error);
    }
    if (set_up(opened, enter, path, options, error) != CKPTD_OK) {
        handle_destroy(opened);
        return error_code(error);
    }
    open_handles_add(opened);
    *handle = opened;
    return CKPTD_OK;
}

ckptd_code ckptd_open(const char *directory, const ckptd_options *options, ckptd **handle,
                      ckptd_error *error)
{
    return open_handle(enter_run, directory, options, handle, error);
}

ckptd_code ckptd_open_files(const char *title, const ckptd_options *options, ckptd **handle,
                            ckptd_error *error)
{
    return open_handle(enter_no_run, title, options, handle, error);
}

uint64_t ckptd_epoch(const ckptd *handle)
{
    return handle == NULL ? 0 : epoch_join_token(&handle->run.epoch);
}

/* The wait was cut short, and its own failure is what close returns. */
static void warn_of_losses(ckptd *handle)
{
    ckptd_error earlier;
    if (outcomes_report_all(&handle->saves.settled, &earlier) != CKPTD_OK) {
        sync_warn(&handle->sync, HOOKS_EARLIER_FAILURE ": %s", earlier.message);
    }
    const pending_save *each = NULL;
    TAILQ_FOREACH (each, &handle->saves.unsettled, link) {
        if (!pending_save_is_with_daemon(each) && !pending_save_is_removal(each) &&
            !stream_window_is_aborted(&each->window)) {
            sync_warn(&handle->sync, "%s: %s is lost: the run was closed before a daemon had it",
                      handle->config.run_path, pending_save_describe(each).text);
        }
    }
}

static ckptd_code finish_saves(ckptd *handle, ckptd_error *error)
{
    const ckptd_hooks *hooks = &handle->config.hooks;
    if (wait_until_settled(handle, hooks, error) != CKPTD_OK ||
        device_waiter_await_abandoned_copies(&handle->devices, error) != CKPTD_OK) {
        warn_of_losses(handle);
        return error_code(error);
    }
    const ckptd_code code = outcomes_report_all(&handle->saves.settled, error);
    daemon_sync_leave(&handle->daemon, hooks);
    return code;
}

ckptd_code ckptd_close(ckptd *handle, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    if (handle == NULL || handle->pid != getpid()) {
        return CKPTD_OK;
    }
    sync_lock(&handle->sync);
    const ckptd_code code = finish_saves(handle, error);
    sync_unlock_and_warn(&handle->sync);
    open_handles_remove(handle);
    handle_destroy(handle);
    return code;
}
