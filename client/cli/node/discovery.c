/* Connecting and looking up a user's name can both block, so each query has a detached thread.
 *
 * discovery_ask starts one for each socket. The thread writes the answer into its query and marks
 * that finished, and discovery_collect moves the answer out and frees the query.
 *
 * A thread cannot be stopped. If its socket goes, or the discovery is closed, its query is marked
 * abandoned, and the thread frees it whenever it ends. */
#include "client/cli/node/discovery.h"

#include <assert.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "client/cli/ui/alloc.h"
#include "client/cli/ui/output.h"
#include "common/util/clock.h"
#include "common/util/size.h"
#include "common/util/state_machine.h"
#include "common/util/thread.h"

typedef enum query_state { QUERY_RUNNING, QUERY_FINISHED, QUERY_ABANDONED } query_state;

static const state_row query_rows[] = {
    [QUERY_RUNNING] = {"running", STATE_BIT(QUERY_FINISHED) | STATE_BIT(QUERY_ABANDONED)},
    [QUERY_FINISHED] = {"finished", 0},
    [QUERY_ABANDONED] = {"abandoned", 0},
};
static const state_machine query_machine = {"query", query_rows, COUNT_OF(query_rows)};

typedef struct query {
    request_message request;
    uint64_t timeout_ms;
    daemon_answer result; /* the thread's, until the query is finished */
    query_state state;    /* under the mutex */
} query;

/* These outlive the discovery, as abandoned threads do. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t finished;

/* The thread lets go with QUERY_FINISHED, and the discovery with QUERY_ABANDONED. Whichever comes
 * second frees the query. */
static void release_query(query *self, query_state next)
{
    pthread_mutex_lock(&mutex);
    const bool is_second = self->state != QUERY_RUNNING;
    assert(self->state != next);
    if (!is_second) {
        STATE_MOVE(&query_machine, self->state, next);
        pthread_cond_signal(&finished);
    }
    pthread_mutex_unlock(&mutex);
    if (is_second) {
        cJSON_Delete(self->result.reply);
        free(self);
    }
}

static short_text name_user(uid_t id)
{
    struct passwd entry;
    struct passwd *user = NULL;
    char strings[4096];
    short_text name = {""};
    if (id == (uid_t)-1) {
        return name;
    }
    if (getpwuid_r(id, &entry, strings, sizeof strings, &user) == 0 && user != NULL) {
        snprintf(name.text, sizeof name.text, "%s", user->pw_name);
    } else {
        snprintf(name.text, sizeof name.text, "%u", id);
    }
    return name;
}

static void *run_query(void *argument)
{
    query *self = argument;
    daemon_answer *result = &self->result;
    client connection;
    ckptd_error error;
    ckptd_code code = client_open(&connection, &result->place, &error);
    if (code == CKPTD_OK) {
        client_send(&connection, &self->request);
        code = client_read_reply(&connection, self->timeout_ms, &result->reply, &error);
    }
    if (code != CKPTD_OK) {
        result->error = error;
    }
    client_close(&connection);
    result->time_ms = clock_ms();
    result->uid = connection.owner;
    result->user = name_user(connection.owner);
    release_query(self, QUERY_FINISHED);
    return NULL;
}

static void start_query(const discovery *self, daemon_answer *each)
{
    query *pending = alloc_check(malloc(sizeof *pending));
    *pending = (query){self->request, self->timeout_ms, {.place = each->place}, QUERY_RUNNING};
    pthread_t thread;
    ckptd_error error;
    if (thread_start(&thread, "ckptctl-ask", run_query, pending, &error) == CKPTD_OK) {
        pthread_detach(thread);
    } else {
        pending->result.error = error;
        STATE_MOVE(&query_machine, pending->state, QUERY_FINISHED);
    }
    each->query = pending;
}

static void free_answer(daemon_answer *each)
{
    cJSON_Delete(each->reply);
    if (each->query != NULL) {
        release_query(each->query, QUERY_ABANDONED);
    }
}

static void add_socket(const address *place, void *context)
{
    discovery *self = context;
    for (size_t i = 0; i < self->answers.count; i++) {
        daemon_answer *known = &self->answers.items[i];
        if (strcmp(known->place.socket.sun_path, place->socket.sun_path) == 0) {
            known->is_listed = true;
            return;
        }
    }
    const daemon_answer fresh = {.place = *place, .is_listed = true};
    alloc_push(&self->answers, fresh);
}

/* $CKPTD_SOCKET may lie outside the usual places, or be another name for a socket in them. */
static void add_own_socket(discovery *self)
{
    address own;
    ckptd_error error;
    struct stat wanted;
    if (address_resolve(NULL, &own, &error) != CKPTD_OK ||
        stat(own.socket.sun_path, &wanted) != 0) {
        return;
    }
    for (size_t i = 0; i < self->answers.count; i++) {
        const daemon_answer *known = &self->answers.items[i];
        struct stat found;
        if (known->is_listed && stat(known->place.socket.sun_path, &found) == 0 &&
            found.st_dev == wanted.st_dev && found.st_ino == wanted.st_ino) {
            return;
        }
    }
    add_socket(&own, self);
}

static int compare_paths(const void *left, const void *right)
{
    return strcmp(((const daemon_answer *)left)->place.socket.sun_path,
                  ((const daemon_answer *)right)->place.socket.sun_path);
}

exit_status discovery_open(discovery *self, const arguments *args, request_message request)
{
    thread_cond_init(&finished);
    *self = (discovery){.all = args->all,
                        .request = request,
                        .timeout_ms =
                            args->timeout_ms != 0 ? args->timeout_ms : CLIENT_DEFAULT_TIMEOUT_MS};
    if (args->all && args->socket_path != NULL) {
        output_diagnostic("--all asks every daemon and --socket asks one: give only one of them");
        return EXIT_USAGE;
    }
    ckptd_error error;
    if (!args->all && address_resolve(args->socket_path, &self->place, &error) != CKPTD_OK) {
        return output_failure(args->json, &error);
    }
    return EXIT_OK;
}

void discovery_ask(discovery *self)
{
    if (self->all) {
        address_each(add_socket, self);
        add_own_socket(self);
    } else {
        add_socket(&self->place, self);
    }
    size_t kept = 0;
    for (size_t i = 0; i < self->answers.count; i++) {
        daemon_answer each = self->answers.items[i];
        if (!each.is_listed) {
            free_answer(&each);
            continue;
        }
        if (each.query == NULL) {
            start_query(self, &each);
        }
        each.is_listed = false;
        self->answers.items[kept++] = each;
    }
    self->answers.count = kept;
    if (kept > 1) {
        qsort(self->answers.items, kept, sizeof(daemon_answer), compare_paths);
    }
}

static bool take_finished(discovery *self)
{
    bool has_all = true;
    for (size_t i = 0; i < self->answers.count; i++) {
        daemon_answer *each = &self->answers.items[i];
        query *pending = each->query;
        if (pending != NULL && pending->state == QUERY_FINISHED) {
            cJSON_Delete(each->reply);
            *each = pending->result;
            each->query = NULL;
            free(pending);
        }
        has_all = has_all && each->query == NULL;
    }
    return has_all;
}

bool discovery_collect(discovery *self, uint64_t timeout_ms)
{
    const uint64_t began_ms = clock_ms();
    pthread_mutex_lock(&mutex);
    bool has_all = take_finished(self);
    for (uint64_t waited_ms = 0; !has_all && waited_ms < timeout_ms;) {
        thread_cond_wait_ms(&finished, &mutex, timeout_ms - waited_ms);
        has_all = take_finished(self);
        waited_ms = clock_ms() - began_ms;
    }
    pthread_mutex_unlock(&mutex);
    return has_all;
}

void discovery_complete(discovery *self)
{
    enum { GRACE_MS = 200 }; /* for a query that has timed out to say whose daemon it was */
    discovery_ask(self);
    discovery_collect(self, self->timeout_ms + GRACE_MS);
    for (size_t i = 0; i < self->answers.count; i++) {
        daemon_answer *each = &self->answers.items[i];
        if (each->query != NULL) {
            cJSON_Delete(each->reply);
            each->reply = NULL;
            client_timed_out(&each->place, self->timeout_ms, &each->error);
        }
    }
}

void discovery_close(discovery *self)
{
    for (size_t i = 0; i < self->answers.count; i++) {
        free_answer(&self->answers.items[i]);
    }
    free(self->answers.items);
    *self = (discovery){0};
}

exit_status discovery_failure(const arguments *args, const ckptd_error *error)
{
    ckptd_error shown = *error;
    if (shown.code == CKPTD_ERR_NOT_FOUND) {
        shown.code = CKPTD_ERR_DAEMON;
    }
    return output_failure(args->json, &shown);
}
