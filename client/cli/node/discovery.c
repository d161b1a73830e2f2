#include "client/cli/node/discovery.h"

#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "client/cli/ui/output.h"
#include "common/util/clock.h"
#include "common/util/size.h"
#include "common/util/thread.h"

/* Connecting and naming a user can both block, so each request has a thread. Whichever of the
 * thread and the survey lets go last frees the probe. */
typedef struct probe {
    const char *request;
    uint64_t timeout_ms;
    answer result;
    bool is_released;
} probe;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t finished;

static void release(probe *self)
{
    pthread_mutex_lock(&mutex);
    const bool is_last = self->is_released;
    self->is_released = true;
    pthread_cond_signal(&finished);
    pthread_mutex_unlock(&mutex);
    if (is_last) {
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

static void *run_probe(void *argument)
{
    probe *self = argument;
    answer *result = &self->result;
    dialogue talk;
    ckptd_error error;
    if (client_begin(&talk, &result->place, self->request, &error) != CKPTD_OK ||
        client_reply(&talk, self->timeout_ms, &result->reply, &error) != CKPTD_OK) {
        result->error = error;
    }
    client_end(&talk);
    result->time_ms = clock_ms();
    result->user = name_user(talk.owner);
    release(self);
    return NULL;
}

static void start_probe(const survey *self, answer *each)
{
    probe *work = output_allocated(malloc(sizeof *work));
    *work = (probe){self->request, self->timeout_ms, {.place = each->place}, false};
    pthread_t thread;
    ckptd_error error;
    if (thread_start(&thread, "ckptctl-ask", run_probe, work, &error) == CKPTD_OK) {
        pthread_detach(thread);
    } else {
        work->result.error = error;
        work->is_released = true;
    }
    each->probe = work;
}

static void forget(answer *each)
{
    cJSON_Delete(each->reply);
    if (each->probe != NULL) {
        release(each->probe);
    }
}

static void note_socket(const address *place, void *context)
{
    survey *self = context;
    for (size_t i = 0; i < self->answers.count; i++) {
        answer *known = &self->answers.items[i];
        if (strcmp(known->place.socket.sun_path, place->socket.sun_path) == 0) {
            known->is_listed = true;
            return;
        }
    }
    const answer fresh = {.place = *place, .is_listed = true};
    if (!array_push(&self->answers, fresh)) {
        output_allocated(NULL);
    }
}

/* $CKPTD_SOCKET may lie outside the usual places, or be another name for a socket in them. */
static void note_own_socket(survey *self)
{
    address own;
    ckptd_error error;
    struct stat wanted;
    if (address_resolve(NULL, &own, &error) != CKPTD_OK ||
        stat(own.socket.sun_path, &wanted) != 0) {
        return;
    }
    for (size_t i = 0; i < self->answers.count; i++) {
        const answer *known = &self->answers.items[i];
        struct stat found;
        if (known->is_listed && stat(known->place.socket.sun_path, &found) == 0 &&
            found.st_dev == wanted.st_dev && found.st_ino == wanted.st_ino) {
            return;
        }
    }
    note_socket(&own, self);
}

static int compare_paths(const void *left, const void *right)
{
    return strcmp(((const answer *)left)->place.socket.sun_path,
                  ((const answer *)right)->place.socket.sun_path);
}

exit_status discovery_open(survey *self, const arguments *given, const char *request)
{
    thread_cond_init(&finished);
    *self = (survey){.all = given->all,
                     .request = request,
                     .timeout_ms =
                         given->timeout_ms != 0 ? given->timeout_ms : CLIENT_USUAL_TIMEOUT_MS};
    if (given->all && given->socket_path != NULL) {
        output_complain("--all asks every daemon and --socket asks one: give only one of them");
        return EXIT_USAGE;
    }
    ckptd_error error;
    if (!given->all && address_resolve(given->socket_path, &self->place, &error) != CKPTD_OK) {
        return output_failure(given, &error);
    }
    return EXIT_FINE;
}

void discovery_ask(survey *self)
{
    if (self->all) {
        address_each(note_socket, self);
        note_own_socket(self);
    } else {
        note_socket(&self->place, self);
    }
    size_t kept = 0;
    for (size_t i = 0; i < self->answers.count; i++) {
        answer each = self->answers.items[i];
        if (!each.is_listed) {
            forget(&each);
            continue;
        }
        if (each.probe == NULL) {
            start_probe(self, &each);
        }
        each.is_listed = false;
        self->answers.items[kept++] = each;
    }
    self->answers.count = kept;
    if (kept > 1) {
        qsort(self->answers.items, kept, sizeof(answer), compare_paths);
    }
}

static bool take_finished(survey *self)
{
    bool has_all = true;
    for (size_t i = 0; i < self->answers.count; i++) {
        answer *each = &self->answers.items[i];
        probe *work = each->probe;
        if (work != NULL && work->is_released) {
            cJSON_Delete(each->reply);
            *each = work->result;
            each->probe = NULL;
            free(work);
        }
        has_all = has_all && each->probe == NULL;
    }
    return has_all;
}

bool discovery_collect(survey *self, uint64_t patience_ms)
{
    const uint64_t began_ms = clock_ms();
    pthread_mutex_lock(&mutex);
    bool has_all = take_finished(self);
    for (uint64_t waited_ms = 0; !has_all && waited_ms < patience_ms;) {
        thread_cond_wait_ms(&finished, &mutex, patience_ms - waited_ms);
        has_all = take_finished(self);
        waited_ms = clock_ms() - began_ms;
    }
    pthread_mutex_unlock(&mutex);
    return has_all;
}

void discovery_complete(survey *self)
{
    enum { GRACE_MS = 200 }; /* for a probe that has timed out to say whose daemon it was */
    discovery_ask(self);
    discovery_collect(self, self->timeout_ms + GRACE_MS);
    for (size_t i = 0; i < self->answers.count; i++) {
        answer *each = &self->answers.items[i];
        if (each->probe != NULL) {
            cJSON_Delete(each->reply);
            each->reply = NULL;
            client_timed_out(&each->place, self->timeout_ms, &each->error);
        }
    }
}

void discovery_close(survey *self)
{
    for (size_t i = 0; i < self->answers.count; i++) {
        forget(&self->answers.items[i]);
    }
    free(self->answers.items);
    *self = (survey){0};
}

exit_status discovery_failure(const arguments *given, const ckptd_error *error)
{
    ckptd_error shown = *error;
    shown.code = shown.code == CKPTD_ERR_NOT_FOUND ? CKPTD_ERR_DAEMON : shown.code;
    return output_failure(given, &shown);
}
