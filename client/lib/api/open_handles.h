/* The handles that are open in this process, by their run's directory. */
#ifndef CKPTD_LIB_API_OPEN_HANDLES_H
#define CKPTD_LIB_API_OPEN_HANDLES_H

#include "client/lib/session/handle.h"

void open_handles_add(ckptd *handle);

/* Returns once no other thread is using the handle through this list. */
void open_handles_remove(ckptd *handle);

/* If this process has the run at `path` open as `rank`, has that handle finish its saves and give
 * way. */
ckptd_code open_handles_replace(const char *path, uint32_t rank, const ckptd_hooks *hooks,
                                ckptd_error *error);

/* Waits for the saves that this process has under way in the run at `path`, or in the run that
 * holds `path`. */
ckptd_code open_handles_await_saves(const char *path, const ckptd_hooks *hooks, ckptd_error *error);

/* Waits a moment, until what the durable saves there displaced is out of sight. It gives up on a
 * daemon that is slow or stopped. */
void open_handles_await_pruning(const char *path);

#endif
