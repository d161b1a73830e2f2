#include "daemon/os/log.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/size.h"
#include "common/util/text.h"
#include "common/util/thread.h"

#define MAX_FILE_BYTES MIB
#define QUEUE_BYTES (256 * KIB)

enum { FLUSH_MS = 1000 };

typedef struct line {
    char text[2 * CKPTD_MESSAGE_BYTES];
    size_t length;
} line;

static char file_path[PATH_MAX]; /* empty unless standard error is a file of our own */
static bool to_journal;

static struct {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool started;
    bool writing;
    char text[QUEUE_BYTES];
    size_t used;
    size_t dropped;
} queue = {.mutex = PTHREAD_MUTEX_INITIALIZER};

/* The variable is inherited by processes whose standard error is something else. */
static bool is_journal(void)
{
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    if (stream == NULL || fstat(STDERR_FILENO, &status) != 0) {
        return false;
    }
    char ours[48];
    snprintf(ours, sizeof ours, "%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    return strcmp(stream, ours) == 0;
}

/* In a shared folder, another user may have put a file or a FIFO there. */
static ckptd_code open_file(ckptd_error *error)
{
    struct stat status;
    if (lstat(file_path, &status) == 0 &&
        (!S_ISREG(status.st_mode) || status.st_uid != geteuid())) {
        return error_set(error, CKPTD_ERR_DENIED,
                         "the log %s is not a file of this user's: remove it, or set CKPTD_SOCKET "
                         "to a path in a private directory",
                         file_path);
    }
    const int flags = O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
    const int fd = open(file_path, flags, 0600);
    if (fd < 0) {
        return error_errno(error, errno, "opening the log %s", file_path);
    }
    dup2(fd, STDERR_FILENO);
    close(fd);
    return CKPTD_OK;
}

ckptd_code log_to_file(const char *path, ckptd_error *error)
{
    snprintf(file_path, sizeof file_path, "%s", path);
    const ckptd_code code = open_file(error);
    if (code != CKPTD_OK) {
        file_path[0] = '\0';
    }
    return code;
}

/* A draining daemon shares the file with its successor, and either may have moved it already. */
static void rotate(void)
{
    struct stat ours;
    if (file_path[0] == '\0' || fstat(STDERR_FILENO, &ours) != 0) {
        return;
    }
    struct stat named;
    const bool moved = lstat(file_path, &named) != 0 || named.st_ino != ours.st_ino;
    const bool full = ours.st_size > (off_t)MAX_FILE_BYTES;
    if (!moved && !full) {
        return;
    }
    char older[sizeof file_path + 2];
    snprintf(older, sizeof older, "%s.1", file_path);
    ckptd_error ignored;
    const bool renewed =
        (moved || rename(file_path, older) == 0) && open_file(&ignored) == CKPTD_OK;
    if (!renewed && full) {
        const int result = ftruncate(STDERR_FILENO, 0);
        (void)result; /* there is nowhere to report that the log failed */
    }
}

static void write_out(const char *text, size_t length)
{
    rotate();
    while (length > 0) {
        const ssize_t written = write(STDERR_FILENO, text, length);
        if (written > 0) {
            text += written;
            length -= (size_t)written;
        } else if (written < 0 && errno == EAGAIN) {
            poll(&(struct pollfd){STDERR_FILENO, POLLOUT, 0}, 1, -1);
        } else if (written == 0 || errno != EINTR) {
            return;
        }
    }
}

/* The length of what starts at `at` if it could break a line, steer a terminal or reorder text. */
static size_t control_length(const unsigned char *at)
{
    if (at[0] < 0x20 || at[0] == 0x7f) {
        return 1;
    }
    if (at[0] == 0xc2) {
        return at[1] < 0xa0 ? 2 : 0; /* C1 */
    }
    const bool separates_or_overrides =
        at[0] == 0xe2 && at[1] == 0x80 && at[2] >= 0xa8 && at[2] <= 0xae;
    const bool isolates = at[0] == 0xe2 && at[1] == 0x81 && at[2] >= 0xa6 && at[2] <= 0xa9;
    return separates_or_overrides || isolates ? 3 : 0;
}

/* Paths and names come from clients. This makes the text harmless, and ends the line. */
static void finish(line *entry)
{
    text_repair_utf8(entry->text);
    entry->length = 0;
    for (const char *at = entry->text; *at != '\0';) {
        const size_t control = control_length((const unsigned char *)at);
        entry->text[entry->length++] = (char)(control > 0 ? '?' : *at);
        at += control > 0 ? control : 1;
    }
    entry->text[entry->length++] = '\n';
}

static void compose(line *entry, log_level level, const char *message)
{
    static const char *const labels[] = {"error: ", "warning: ", ""};
    static const char *const priorities[] = {"<3>", "<4>", "<6>"};
    char stamp[32] = "";
    if (!to_journal) {
        const time_t now = time(NULL);
        struct tm parts;
        strftime(stamp, sizeof stamp, "%Y-%m-%dT%H:%M:%SZ ", gmtime_r(&now, &parts));
    }
    snprintf(entry->text, sizeof entry->text, "%s%s%s", stamp,
             to_journal ? priorities[level] : labels[level], message);
    finish(entry);
}

static void report_dropped(size_t count)
{
    char message[96];
    snprintf(message, sizeof message, "%zu lines were dropped while the log was blocked", count);
    line entry;
    compose(&entry, LOG_LEVEL_WARNING, message);
    write_out(entry.text, entry.length);
}

static void *write_queue(void *unused)
{
    static char taken[QUEUE_BYTES];
    pthread_mutex_lock(&queue.mutex);
    for (;;) {
        while (queue.used == 0) {
            pthread_cond_wait(&queue.changed, &queue.mutex);
        }
        const size_t length = queue.used;
        const size_t dropped = queue.dropped;
        memcpy(taken, queue.text, length);
        queue.used = queue.dropped = 0;
        queue.writing = true;
        pthread_mutex_unlock(&queue.mutex);
        write_out(taken, length);
        if (dropped > 0) {
            report_dropped(dropped);
        }
        pthread_mutex_lock(&queue.mutex);
        queue.writing = false;
        pthread_cond_broadcast(&queue.changed);
    }
    return unused;
}

ckptd_code log_start(ckptd_error *error)
{
    to_journal = is_journal();
    thread_cond_init(&queue.changed);
    pthread_t thread;
    TRY(thread_start(&thread, "ckptd-log", write_queue, NULL, error));
    pthread_detach(thread);
    queue.started = true;
    return CKPTD_OK;
}

static void submit(const line *entry)
{
    if (!queue.started) {
        write_out(entry->text, entry->length);
        return;
    }
    pthread_mutex_lock(&queue.mutex);
    if (queue.dropped > 0 || entry->length > sizeof queue.text - queue.used) {
        queue.dropped++;
    } else {
        memcpy(queue.text + queue.used, entry->text, entry->length);
        queue.used += entry->length;
        pthread_cond_broadcast(&queue.changed);
    }
    pthread_mutex_unlock(&queue.mutex);
}

void log_line(log_level level, const char *format, ...)
{
    line entry;
    char message[sizeof entry.text - 64];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    compose(&entry, level, message);
    submit(&entry);
}

void log_fatal(const char *message)
{
    line entry;
    snprintf(entry.text, sizeof entry.text, "%s%s", is_journal() ? "<3>" : "ckptd: ", message);
    finish(&entry);
    submit(&entry);
    log_flush();
}

void log_flush(void)
{
    const uint64_t deadline_ms = clock_ms() + FLUSH_MS;
    pthread_mutex_lock(&queue.mutex);
    for (uint64_t now_ms = clock_ms(); (queue.used > 0 || queue.writing) && now_ms < deadline_ms;
         now_ms = clock_ms()) {
        thread_cond_wait_ms(&queue.changed, &queue.mutex, deadline_ms - now_ms);
    }
    pthread_mutex_unlock(&queue.mutex);
}
