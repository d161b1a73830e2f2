/* Metrics need not survive a power loss, so nothing here is synced. */
#include "daemon/monitor/metrics_file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/thread.h"
#include "daemon/os/log.h"

enum { CLOSE_PATIENCE_MS = 1000 };

struct metrics_file {
    pthread_t thread;
    ino_t inode; /* of what it wrote last */

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    buffer next;
    bool closing;
    bool closed;

    char path[];
};

static bool write_all(int fd, const buffer *text)
{
    for (size_t at = 0; at < text->size;) {
        const ssize_t written = write(fd, text->data + at, text->size - at);
        if (written < 0) {
            return false;
        }
        at += (size_t)written;
    }
    return true;
}

/* node_exporter reads only names that end in ".prom", so it never sees the draft. */
static ckptd_code publish(metrics_file *self, const buffer *text, ckptd_error *error)
{
    char draft[PATH_MAX + sizeof ".XXXXXX"];
    snprintf(draft, sizeof draft, "%s.XXXXXX", self->path);
    const int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0) {
        return error_errno(error, errno, "writing the metrics file %s", self->path);
    }
    struct stat status;
    const bool filled = write_all(fd, text) && fchmod(fd, 0644) == 0 && fstat(fd, &status) == 0;
    const int fill_errno = errno;
    if (close(fd) == 0 && filled && rename(draft, self->path) == 0) {
        self->inode = status.st_ino;
        return CKPTD_OK;
    }
    error_format_errno(error, filled ? errno : fill_errno, "writing the metrics file %s",
                       self->path);
    unlink(draft);
    return error_code(error);
}

/* False once it is closing. */
static bool await_text(metrics_file *self, buffer *text)
{
    pthread_mutex_lock(&self->mutex);
    while (self->next.size == 0 && !self->closing) {
        pthread_cond_wait(&self->changed, &self->mutex);
    }
    *text = self->next;
    self->next = (buffer){0};
    const bool closing = self->closing;
    pthread_mutex_unlock(&self->mutex);
    return !closing;
}

static void *run_writer(void *argument)
{
    metrics_file *self = argument;
    buffer text = {0};
    for (bool failing = false; await_text(self, &text); buffer_free(&text)) {
        ckptd_error error;
        const bool failed = publish(self, &text, &error) != CKPTD_OK;
        if (failed && !failing) {
            log_line(LOG_LEVEL_WARNING, "%s", error.message);
        } else if (failing && !failed) {
            log_line(LOG_LEVEL_INFO, "the metrics file %s is written again", self->path);
        }
        failing = failed;
    }
    buffer_free(&text);
    /* By now the file may be the next daemon's. */
    struct stat status;
    if (lstat(self->path, &status) == 0 && status.st_ino == self->inode) {
        unlink(self->path);
    }
    pthread_mutex_lock(&self->mutex);
    self->closed = true;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->mutex);
    return NULL;
}

static void destroy(metrics_file *self)
{
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->mutex);
    free(self);
}

ckptd_code metrics_file_open(const char *path, metrics_file **opened, ckptd_error *error)
{
    const size_t path_bytes = strlen(path) + 1;
    metrics_file *self = calloc(1, sizeof *self + path_bytes);
    if (self == NULL) {
        return error_no_memory(error);
    }
    memcpy(self->path, path, path_bytes);
    pthread_mutex_init(&self->mutex, NULL);
    thread_cond_init(&self->changed);
    if (thread_start(&self->thread, "ckptd-metrics", run_writer, self, error) != CKPTD_OK) {
        destroy(self);
        return error_code(error);
    }
    *opened = self;
    return CKPTD_OK;
}

void metrics_file_replace(metrics_file *self, buffer *text)
{
    if (!text->failed) {
        pthread_mutex_lock(&self->mutex);
        const buffer unwritten = self->next;
        self->next = *text;
        *text = unwritten;
        pthread_cond_broadcast(&self->changed);
        pthread_mutex_unlock(&self->mutex);
    }
    buffer_free(text);
}

void metrics_file_close(metrics_file *self)
{
    const uint64_t began_ms = clock_ms();
    pthread_mutex_lock(&self->mutex);
    self->closing = true;
    pthread_cond_broadcast(&self->changed);
    while (!self->closed && clock_ms() - began_ms < CLOSE_PATIENCE_MS) {
        thread_cond_wait_ms(&self->changed, &self->mutex, CLOSE_PATIENCE_MS);
    }
    const bool closed = self->closed;
    pthread_mutex_unlock(&self->mutex);
    if (closed) {
        pthread_join(self->thread, NULL);
        destroy(self);
    } else {
        log_line(LOG_LEVEL_WARNING, "the disk of the metrics file %s hangs", self->path);
        pthread_detach(self->thread);
    }
}
