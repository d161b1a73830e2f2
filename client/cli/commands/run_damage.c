/* A child process does the looking, so that a disk that hangs cannot hold up the verdict. It
 * writes a count for each run into a pipe. */
#include "client/cli/commands/run_damage.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/node/reply_fields.h"
#include "client/cli/ui/alloc.h"
#include "common/repo/integrity/damage.h"
#include "common/util/clock.h"

#define UNKNOWN SIZE_MAX

/* A run that takes longer has the daemon's word for it, and so have those after it. */
enum { MAX_WAIT_MS = 1000 };

typedef ARRAY(cJSON *) run_objects;

static void add_runs(run_objects *runs, const daemon_answer *daemon, const char *list)
{
    cJSON *run = NULL;
    cJSON_ArrayForEach (run, field(daemon->reply, list)) {
        if (cJSON_IsObject(run) && field_count(run, "rank") == 0) {
            alloc_push(runs, run);
        }
    }
}

/* A trainer in a container may mean another directory by that path, which then is no run. */
static size_t count_damage(const char *path)
{
    folder run;
    ckptd_error ignored;
    if (path[0] != '/' || folder_open(path, &run, &ignored) != CKPTD_OK) {
        return UNKNOWN;
    }
    struct stat status;
    catalog list = {0};
    size_t count = 0;
    if (folder_stat(&run, NAME_PENDING, &status, &ignored) != CKPTD_OK ||
        damage_count(&run, &list, false, &count, &ignored) != CKPTD_OK) {
        count = UNKNOWN;
    }
    catalog_free(&list);
    folder_close(&run);
    return count;
}

static _Noreturn void send_counts(const run_objects *runs, int fd)
{
    close(STDOUT_FILENO); /* whoever reads those must not wait for this process */
    close(STDERR_FILENO);
    for (size_t i = 0; i < runs->count; i++) {
        const size_t count = count_damage(field_text(runs->items[i], "path"));
        if (write(fd, &count, sizeof count) != sizeof count) {
            break;
        }
    }
    _exit(0);
}

/* Returns whether all came. */
static bool receive_counts(const run_objects *runs, int fd, uint64_t timeout_ms)
{
    const uint64_t deadline_ms = clock_ms() + timeout_ms;
    for (size_t i = 0; i < runs->count; i++) {
        struct pollfd waited = {.fd = fd, .events = POLLIN};
        const uint64_t left_ms = deadline_ms - size_min(clock_ms(), deadline_ms);
        size_t count = 0;
        if (poll(&waited, 1, (int)left_ms) != 1 || read(fd, &count, sizeof count) != sizeof count) {
            return false;
        }
        if (count != UNKNOWN) {
            cJSON_DeleteItemFromObjectCaseSensitive(runs->items[i], "damaged_checkpoints");
            cJSON_AddNumberToObject(runs->items[i], "damaged_checkpoints", (double)count);
        }
    }
    return true;
}

static void ask_child(const run_objects *runs, uint64_t timeout_ms)
{
    int ends[2];
    if (pipe(ends) != 0) {
        return;
    }
    const pid_t child = fork();
    if (child == 0) {
        send_counts(runs, ends[1]);
    }
    close(ends[1]);
    if (child > 0 && receive_counts(runs, ends[0], timeout_ms)) {
        waitpid(child, NULL, 0);
    } else if (child > 0) {
        kill(child, SIGKILL);
    }
    close(ends[0]);
}

void run_damage_update(const discovery *source)
{
    run_objects runs = {0};
    for (size_t i = 0; i < source->answers.count; i++) {
        const daemon_answer *daemon = &source->answers.items[i];
        if (daemon->reply != NULL && daemon->uid == geteuid()) {
            add_runs(&runs, daemon, "runs");
            add_runs(&runs, daemon, "ended");
        }
    }
    if (runs.count > 0) {
        ask_child(&runs, size_min(source->timeout_ms, MAX_WAIT_MS));
    }
    free((void *)runs.items);
}
