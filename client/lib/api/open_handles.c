/* Another thread borrows a handle from the list, works under that handle's lock with hooks of its
 * own, and gives it back. Close takes the handle off the list, and waits for the borrowers. The
 * list's lock is never held together with a handle's.
 *
 * If a handle that should give way cannot finish its saves, it stays open, and the new open fails.
 * A forked child starts with an empty list. */
#include "client/lib/api/open_handles.h"

#include <libgen.h>
#include <stdio.h>

#include "client/lib/api/wait.h"
#include "common/util/clock.h"

enum { PRUNING_PATIENCE_MS = 5000 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t returned = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, ckptd) handles;

static void lock(void)
{
    pthread_mutex_lock(&mutex);
}

static void unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

static void forget_in_child(void)
{
    LIST_INIT(&handles);
    pthread_cond_init(&returned, NULL);
    unlock();
}

static void install(void)
{
    pthread_atfork(lock, unlock, forget_in_child);
}

static void enter(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install);
    lock();
}

void open_handles_add(ckptd *handle)
{
    enter();
    LIST_INSERT_HEAD(&handles, handle, registration.link);
    unlock();
}

void open_handles_remove(ckptd *handle)
{
    enter();
    LIST_REMOVE(handle, registration.link);
    while (handle->registration.borrowers > 0) {
        pthread_cond_wait(&returned, &mutex);
    }
    unlock();
}

#define ANY_RANK UINT32_MAX

/* NULL if this process does not write the directory at `path`. */
static ckptd *borrow(const char *path, uint32_t rank)
{
    struct stat status;
    ckptd_error ignored;
    if (folder_stat_path(path, &status, &ignored) != CKPTD_OK) {
        return NULL;
    }
    ckptd *each = NULL;
    enter();
    LIST_FOREACH (each, &handles, registration.link) {
        if (each->run.device == status.st_dev && each->run.inode == status.st_ino &&
            !each->registration.superseded && (rank == ANY_RANK || rank == each->config.rank)) {
            each->registration.borrowers++;
            break;
        }
    }
    unlock();
    return each;
}

static void give_back(ckptd *handle, bool is_superseded)
{
    lock();
    handle->registration.superseded |= is_superseded;
    handle->registration.borrowers--;
    pthread_cond_broadcast(&returned);
    unlock();
}

ckptd_code open_handles_replace(const char *path, uint32_t rank, const ckptd_hooks *hooks,
                                ckptd_error *error)
{
    ckptd *older = borrow(path, rank);
    if (older == NULL) {
        return CKPTD_OK;
    }
    sync_lock(&older->sync);
    older->sync.replaced = true;
    const ckptd_code code = wait_until_settled(older, hooks, error);
    if (code == CKPTD_OK) {
        daemon_sync_leave(&older->daemon, hooks);
        slot_pool_drop_all(&older->pool);
    }
    older->sync.replaced = code == CKPTD_OK;
    sync_unlock(&older->sync);
    if (code == CKPTD_OK) {
        epoch_yield(&older->run.folder, &older->run.epoch);
    }
    give_back(older, code == CKPTD_OK);
    return code;
}

ckptd_code open_handles_await_saves(const char *path, const ckptd_hooks *hooks, ckptd_error *error)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    ckptd *handle = borrow(path, ANY_RANK);
    if (handle == NULL) {
        handle = borrow(dirname(copy), ANY_RANK);
    }
    if (handle == NULL) {
        return CKPTD_OK;
    }
    sync_lock(&handle->sync);
    const ckptd_code code = wait_until_settled(handle, hooks, error);
    sync_unlock(&handle->sync);
    give_back(handle, false);
    return code;
}

static int has_passed(void *deadline_ms)
{
    return clock_ms() >= *(const uint64_t *)deadline_ms;
}

void open_handles_await_pruning(const char *path)
{
    ckptd *handle = borrow(path, 0);
    if (handle == NULL) {
        return;
    }
    uint64_t deadline_ms = clock_ms() + PRUNING_PATIENCE_MS;
    ckptd_error ignored;
    sync_lock(&handle->sync);
    wait_until_pruned(handle, &(ckptd_hooks){.interrupted = has_passed, .user = &deadline_ms},
                      &ignored);
    sync_unlock(&handle->sync);
    give_back(handle, false);
}
