#include "daemon/ipc/drain.h"

#include <assert.h>
#include <stdlib.h>

#include "daemon/os/log.h"
#include "daemon/session/session_table.h"

typedef struct drain {
    TAILQ_ENTRY(drain) link;
    client *asker;
    uint64_t last_arrival; /* of the jobs that it awaits */
    uint64_t saves_durable;
    uint64_t saves_failed;
    ARRAY(drain_failure) failures; /* the first few of those */
    arena paths;                   /* what they point to */
} drain;

void drain_list_init(drain_list *self, session_table *sessions)
{
    *self = (drain_list){.sessions = sessions};
    TAILQ_INIT(&self->waiting);
}

ckptd_code drain_begin(drain_list *self, client *asker, bool then_stop, ckptd_error *error)
{
    assert(client_is_monitor(asker) && !asker->awaits_reply);
    drain *added = calloc(1, sizeof *added);
    if (added == NULL) {
        return error_no_memory(error);
    }
    log_line(LOG_LEVEL_INFO, "pid %d asks for a drain%s", asker->peer.pid,
             then_stop ? ", and then a stop" : "");
    added->asker = asker;
    added->last_arrival = self->sessions->arrivals;
    TAILQ_INSERT_TAIL(&self->waiting, added, link);
    asker->awaits_reply = true;
    if (then_stop && !self->stop_wanted) {
        self->stop_wanted = true;
        self->stop_after = added->last_arrival;
    }
    session_table_flush(self->sessions);
    return CKPTD_OK;
}

/* If memory runs out, a failure is counted but not listed. */
static void count_outcome(drain *self, const session *source, const job *work)
{
    if (work->state == JOB_DONE) {
        self->saves_durable++;
        return;
    }
    self->saves_failed++;
    if (self->failures.count == MESSAGE_MAX_DRAIN_FAILURES) {
        return;
    }
    const drain_failure failure = {arena_strdup(&self->paths, session_path(source)),
                                   source->runner.id.rank, job_step(work), work->result.failure};
    if (failure.path != NULL) {
        (void)array_push(&self->failures, failure);
    }
}

void drain_observe(drain_list *self, const session_event *event)
{
    if (event->kind != SESSION_EVENT_FINISHED || !job_counts_as_save(event->about)) {
        return;
    }
    drain *each = NULL;
    TAILQ_FOREACH (each, &self->waiting, link) {
        if (event->about->arrival <= each->last_arrival) {
            count_outcome(each, event->source, event->about);
        }
    }
}

static void remove_drain(drain_list *self, drain *ended)
{
    TAILQ_REMOVE(&self->waiting, ended, link);
    assert(TAILQ_FIRST(&self->waiting) != ended); /* which the analyser cannot see for itself */
    ended->asker->awaits_reply = false;
    free(ended->failures.items);
    arena_free(&ended->paths);
    free(ended);
}

bool drain_answer(drain_list *self)
{
    if (TAILQ_EMPTY(&self->waiting) && !self->stop_wanted) {
        return false;
    }
    const uint64_t first_unfinished = session_table_first_arrival(self->sessions);
    const bool stops = self->stop_wanted && first_unfinished > self->stop_after;
    const bool stopping = stops || server_is_stopping(*self->sessions->services.server);
    /* An older drain awaits no more than a newer one. */
    drain *oldest = TAILQ_FIRST(&self->waiting);
    for (; oldest != NULL && first_unfinished > oldest->last_arrival;
         oldest = TAILQ_FIRST(&self->waiting)) {
        client *asker = oldest->asker;
        const drain_reply reply = {oldest->failures.items, oldest->failures.count,
                                   oldest->saves_durable, oldest->saves_failed, stopping};
        client_send_reply(asker, &(reply_message){REQUEST_DRAIN, .drain = reply});
        remove_drain(self, oldest);
        connection_resume(&asker->conn);
    }
    if (stops) {
        self->stop_wanted = false;
    }
    return stops;
}

void drain_leave(drain_list *self, client *leaving)
{
    drain *each = NULL;
    TAILQ_FOREACH (each, &self->waiting, link) {
        if (each->asker == leaving) {
            remove_drain(self, each);
            return;
        }
    }
}
