#include "daemon/ipc/client.h"

#include <assert.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/util/state_machine.h"

static const state_row rows[] = {
    [CLIENT_NEW] = {"new", STATE_BIT(CLIENT_MONITOR) | STATE_BIT(CLIENT_TRAINER)},
    [CLIENT_MONITOR] = {"monitor", STATE_BIT(CLIENT_WATCHER) | STATE_BIT(CLIENT_TRAINER)},
    [CLIENT_WATCHER] = {"watcher", STATE_BIT(CLIENT_MONITOR)},
    [CLIENT_TRAINER] = {"trainer", 0},
};
static const state_machine roles = {"client", rows, COUNT_OF(rows)};

static client *client_of(const connection *conn)
{
    return CONTAINER_OF(conn, client, conn);
}

static connection_hold hold(const connection *conn)
{
    const client *self = client_of(conn);
    if (self->awaits_reply) {
        return CONNECTION_HOLD_FOR_REPLY;
    }
    if (self->role == CLIENT_WATCHER) {
        return CONNECTION_HOLD_FOR_EVENTS;
    }
    return self->role == CLIENT_TRAINER ? CONNECTION_HOLD_UNTIL_CLOSED : CONNECTION_HOLD_NONE;
}

static void on_line(connection *conn, const char *line, size_t length)
{
    client *self = client_of(conn);
    const client_callbacks *callbacks = &self->list->callbacks;
    callbacks->on_request(callbacks->context, self, line, length);
}

static void on_input_end(connection *conn)
{
    const client *self = client_of(conn);
    if (self->opened != NULL) {
        session_finish(self->opened);
    }
}

static void on_bad_input(connection *conn, const ckptd_error *error)
{
    client_send_reply(client_of(conn), &(reply_message){REQUEST_NONE, .error = *error});
}

static void on_close(connection *conn)
{
    client *self = client_of(conn);
    client_list *list = self->list;
    session *opened = self->opened;
    self->opened = NULL;
    if (opened != NULL) {
        session_finish(opened);
    }
    list->callbacks.on_leave(list->callbacks.context, self);
    TAILQ_REMOVE(&list->all, self, link);
    list->count--;
}

static void on_release(connection *conn)
{
    free(client_of(conn));
}

static const connection_callbacks callbacks_of_clients = {hold,         on_line,  on_input_end,
                                                          on_bad_input, on_close, on_release};

void client_list_init(client_list *self, uv_loop_t *loop, const client_callbacks *callbacks)
{
    *self = (client_list){.loop = loop, .callbacks = *callbacks};
    TAILQ_INIT(&self->all);
}

client *client_list_find_trainer(const client_list *self, const session *opened)
{
    assert(opened != NULL);
    client *each = NULL;
    TAILQ_FOREACH (each, &self->all, link) {
        if (each->opened == opened) {
            return each;
        }
    }
    return NULL;
}

bool client_list_has_only_monitors(const client_list *self)
{
    const client *each = NULL;
    TAILQ_FOREACH (each, &self->all, link) {
        if (!client_is_monitor(each)) {
            return false;
        }
    }
    return true;
}

void client_list_close_all(client_list *self)
{
    while (!TAILQ_EMPTY(&self->all)) {
        connection_close(&TAILQ_FIRST(&self->all)->conn);
    }
}

client *client_create(client_list *list, int fd, client_identity peer)
{
    client *self = calloc(1, sizeof *self);
    if (self == NULL) {
        close(fd);
        return NULL;
    }
    self->list = list;
    self->peer = peer;
    if (!connection_open(&self->conn, list->loop, fd, peer.is_owner, &callbacks_of_clients)) {
        free(self);
        return NULL;
    }
    TAILQ_INSERT_TAIL(&list->all, self, link);
    list->count++;
    return self;
}

void client_set_role(client *self, client_role to)
{
    STATE_MOVE(&roles, self->role, to);
}

void client_attach(client *self, session *opened)
{
    assert(self->peer.is_owner);
    client *previous = client_list_find_trainer(self->list, opened);
    if (previous != NULL) {
        client_dismiss(previous);
    }
    client_set_role(self, CLIENT_TRAINER);
    self->opened = opened;
    session_attach(opened, self->peer.pid);
}

void client_dismiss(client *self)
{
    assert(self->role == CLIENT_TRAINER);
    self->opened = NULL;
    connection_close(&self->conn);
}

void client_send_reply(client *self, const reply_message *reply)
{
    buffer line = {0};
    reply_encode(reply, &line);
    connection_send(&self->conn, &line);
    buffer_free(&line);
}

void client_send_event(client *self, const event_message *event)
{
    buffer line = {0};
    event_encode(event, &line);
    connection_send(&self->conn, &line);
    buffer_free(&line);
}

void client_refuse(client *self, const ckptd_error *error)
{
    on_bad_input(&self->conn, error);
    connection_close(&self->conn);
}
