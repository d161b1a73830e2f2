#include "client/lib/session/open_run.h"

#include <stdio.h>
#include <string.h>

#include "common/codec/hash.h"
#include "common/interop/foreign_formats.h"

void open_run_init(open_run *self)
{
    *self = (open_run){.folder.fd = -1, .epoch = {.run_lock_fd = -1, .live_fd = -1}};
}

ckptd_code open_run_make_folder(open_run *self, const char *directory, uint32_t rank,
                                ckptd_error *error)
{
    if (foreign_formats_refuse(directory, error) != CKPTD_OK) {
        return error_suffix(error, ". To start a new run, name another folder");
    }
    TRY(folder_create(directory, &self->folder, error));
    TRY(foreign_formats_refuse_checkpoint(&self->folder, error));
    ckptd_error ignored; /* the path is only shown */
    if (folder_resolve_path(directory, self->absolute_path, &ignored) != CKPTD_OK) {
        snprintf(self->absolute_path, sizeof self->absolute_path, "%s", self->folder.path);
    }
    struct stat status;
    TRY(folder_stat(&self->folder, "", &status, error));
    self->device = status.st_dev;
    self->inode = status.st_ino;
    snprintf(self->key, sizeof self->key, "%u:%jx:%jx", rank, (uintmax_t)self->device,
             (uintmax_t)self->inode);
    return CKPTD_OK;
}

ckptd_code open_run_for_files(open_run *self, const char *title, ckptd_error *error)
{
    TRY(folder_open("/", &self->folder, error));
    snprintf(self->folder.path, sizeof self->folder.path, "%s", title);
    snprintf(self->absolute_path, sizeof self->absolute_path, "%s", title);
    snprintf(self->key, sizeof self->key, "files:%s",
             hash_to_text(hash_bytes(title, strlen(title))).text);
    self->epoch.number = self->epoch.ranks = 1;
    self->epoch.writer = token_make();
    self->only_files = true;
    return CKPTD_OK;
}

ckptd_code open_run_enter_epoch(open_run *self, const handle_config *config, uint64_t joined_epoch,
                                ckptd_error *error)
{
    if (config->rank != 0) {
        return epoch_join(&self->folder, joined_epoch, config->ranks, config->timeout_ms,
                          &config->hooks, &self->epoch, error);
    }
    return epoch_begin(&self->folder, config->ranks, config->timeout_ms, &config->hooks,
                       &self->epoch, error);
}

void open_run_close(open_run *self, bool finished)
{
    epoch_end(&self->folder, &self->epoch, finished && !self->only_files);
    folder_close(&self->folder);
}
