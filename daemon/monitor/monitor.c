#include "daemon/monitor/monitor.h"

#include <pwd.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "daemon/ipc/drain.h"
#include "daemon/ipc/watch.h"
#include "daemon/monitor/metrics.h"
#include "daemon/monitor/metrics_file.h"

enum { FILE_USUAL_MS = 5000, FILE_SOONEST_MS = 500 };

static void name_user(monitor *self)
{
    char space[16384];
    struct passwd entry;
    struct passwd *found = NULL;
    if (getpwuid_r(geteuid(), &entry, space, sizeof space, &found) == 0 && found != NULL) {
        snprintf(self->user, sizeof self->user, "%s", found->pw_name);
    } else {
        snprintf(self->user, sizeof self->user, "%u", geteuid());
    }
}

static void write_file(server *owner)
{
    monitor *self = &owner->monitoring;
    buffer text = {0};
    metrics_write(owner, &text);
    metrics_file_replace(self->file, &text);
    self->file_written_ms = clock_ms();
    self->file_outdated = false;
}

ckptd_code monitor_start(server *owner, ckptd_error *error)
{
    name_user(&owner->monitoring);
    if (owner->config->metrics_path[0] == '\0') {
        return CKPTD_OK;
    }
    TRY(metrics_file_open(owner->config->metrics_path, &owner->monitoring.file, error));
    write_file(owner);
    return CKPTD_OK;
}

void monitor_stop(server *owner)
{
    monitor *self = &owner->monitoring;
    if (self->file != NULL) {
        metrics_file_close(self->file);
        self->file = NULL;
    }
    run_stats_free_all(&self->records);
}

void monitor_tick(server *owner)
{
    monitor *self = &owner->monitoring;
    run_stats_expire(&self->records);
    const uint64_t due_ms = self->file_outdated ? FILE_SOONEST_MS : FILE_USUAL_MS;
    if (self->file != NULL && clock_ms() - self->file_written_ms >= due_ms) {
        write_file(owner);
    }
    monitor_review(owner);
}

void monitor_begin_stopping(server *owner)
{
    owner->monitoring.file_outdated = true;
    json_out event = watch_event("stopping", NULL);
    watch_publish(owner, &event);
}

static bool has_only_monitors(const server *owner)
{
    const connection *each = NULL;
    TAILQ_FOREACH (each, &owner->connections, link) {
        if (!each->is_monitor) {
            return false;
        }
    }
    return owner->run_count == 0;
}

void monitor_review(server *owner)
{
    drain_review(owner);
    if (owner->draining && has_only_monitors(owner)) {
        while (owner->connection_count > 0) {
            connection_close(TAILQ_FIRST(&owner->connections));
        }
    }
}
