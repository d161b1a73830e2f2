#include "client/lib/api/open_handles.h"

#include <libgen.h>
#include <stdio.h>

#include "client/lib/api/wait.h"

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
    LIST_INSERT_HEAD(&handles, handle, registered);
    unlock();
}

void open_handles_remove(ckptd *handle)
{
    enter();
    LIST_REMOVE(handle, registered);
    while (handle->borrowers > 0) {
        pthread_cond_wait(&returned, &mutex);
    }
    unlock();
}

#define ANY_RANK UINT32_MAX

/* NULL if this process does not write the directory at `path`. */
static ckptd *borrow(const char *path, uint32_t rank)
{
    struct stat status;
    if (stat(path, &status) != 0) {
        return NULL;
    }
    ckptd *each = NULL;
    enter();
    LIST_FOREACH (each, &handles, registered) {
        if (each->device == status.st_dev && each->inode == status.st_ino && !each->gave_way &&
            (rank == ANY_RANK || rank == each->rank)) {
            each->borrowers++;
            break;
        }
    }
    unlock();
    return each;
}

static void give_back(ckptd *handle, bool gave_way)
{
    lock();
    handle->gave_way |= gave_way;
    handle->borrowers--;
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
    pthread_mutex_lock(&older->mutex);
    older->replaced = true;
    const ckptd_code code = wait_until_settled(older, hooks, error);
    if (code == CKPTD_OK) {
        connection_say_goodbye(older, hooks);
        older->memory = (grant){0}; /* which has its slots freed */
        pthread_cond_broadcast(&older->changed);
    }
    older->replaced = code == CKPTD_OK;
    pthread_mutex_unlock(&older->mutex);
    if (code == CKPTD_OK) {
        epoch_yield(&older->run, &older->era);
    }
    give_back(older, code == CKPTD_OK);
    return code;
}

ckptd_code open_handles_await_saves(const char *path, const ckptd_hooks *hooks, ckptd_error *error)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    ckptd *handle = borrow(path, ANY_RANK);
    handle = handle != NULL ? handle : borrow(dirname(copy), ANY_RANK);
    if (handle == NULL) {
        return CKPTD_OK;
    }
    pthread_mutex_lock(&handle->mutex);
    const ckptd_code code = wait_until_settled(handle, hooks, error);
    pthread_mutex_unlock(&handle->mutex);
    give_back(handle, false);
    return code;
}
