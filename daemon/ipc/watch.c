#include "daemon/ipc/watch.h"

#include "common/util/clock.h"
#include "daemon/os/log.h"

#define MAX_BEHIND_BYTES (256 * KIB)

void watch_subscribe(connection *client)
{
    client->owner->monitoring.watcher_count += !client->is_watcher;
    client->is_watcher = true;
}

static void unsubscribe(connection *client)
{
    client->owner->monitoring.watcher_count--;
    client->is_watcher = false;
}

void watch_leave(connection *client)
{
    if (!client->is_watcher) {
        return;
    }
    unsubscribe(client);
    if (client->owner->draining && client->owner->run_count == 0) {
        json_out event = watch_event("stopped", NULL);
        connection_send(client, &event);
    }
}

json_out watch_event(const char *name, const run *about)
{
    if (about != NULL && about->owner->monitoring.watcher_count == 0) {
        return (json_out){.failed = true};
    }
    json_out event = json_begin();
    json_add_text(&event, event.root, "event", name);
    json_add_count(&event, event.root, "time_ms", clock_wall_ms());
    if (about != NULL) {
        json_add_text(&event, event.root, "path", about->facts->path);
        json_add_count(&event, event.root, "rank", about->storage.rank);
        json_add_count(&event, event.root, "epoch", about->storage.epoch_number);
    }
    return event;
}

/* A stream never has a gap: it ends instead. */
static void deliver(connection *client, const buffer *line)
{
    if (!line->failed && client->output.size + line->size <= MAX_BEHIND_BYTES) {
        connection_send_line(client, line);
        return;
    }
    log_line(LOG_LEVEL_WARNING, "dropped a watcher (pid %d): %s", client->pid,
             line->failed ? "out of memory" : "it reads too slowly");
    client->owner->monitoring.watchers_dropped++;
    unsubscribe(client);
    connection_cut(client);
}

void watch_publish(server *owner, json_out *event)
{
    buffer line = {0};
    json_end(event, &line);
    size_t left = owner->monitoring.watcher_count;
    for (connection *each = TAILQ_FIRST(&owner->connections); left > 0;
         each = TAILQ_NEXT(each, link)) {
        if (each->is_watcher) {
            left--;
            deliver(each, &line);
        }
    }
    buffer_free(&line);
}
