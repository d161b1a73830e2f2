#include "daemon/ipc/client_events.h"

#include "daemon/ipc/client.h"

static void send_outcome(client *trainer, const job *work)
{
    const uint64_t sequence = work->request.sequence;
    if (work->state != JOB_DONE) {
        /* A trainer whose windows this daemon stopped taking gives that save to the next one. */
        if (work->stream == JOB_STREAM_CUT_OFF && session_daemon_is_stopping(trainer->opened)) {
            return;
        }
        const failed_event failed = {job_step(work), work->state == JOB_CANCELLED,
                                     work->result.failure};
        client_send_event(trainer, &(event_message){EVENT_FAILED, sequence, .failed = failed});
        return;
    }
    if (!job_is_save(work)) {
        client_send_event(trainer, &(event_message){.kind = EVENT_REMOVED, .sequence = sequence});
        return;
    }
    const index_totals *totals = &work->result.commit.totals;
    const durable_event durable = {job_step(work),      work->result.commit.name.text,
                                   totals->raw_bytes,   totals->stored_bytes,
                                   totals->nan_tensors, work->result.prunes};
    client_send_event(trainer, &(event_message){EVENT_DURABLE, sequence, .durable = durable});
}

void client_events_observe(const client_list *clients, const session_event *event)
{
    client *trainer = client_list_find_trainer(clients, event->source);
    if (trainer == NULL) {
        return;
    }
    const job *work = event->about;
    event_message message = {0};
    switch (event->kind) {
    case SESSION_EVENT_STARTED:
        trainer->reported_activity = 0;
        return;
    case SESSION_EVENT_SETTLED:
        send_outcome(trainer, work);
        return;
    case SESSION_EVENT_ENDED:
        client_dismiss(trainer);
        return;
    case SESSION_EVENT_ROOM:
        message.kind = EVENT_ROOM;
        message.sequence = work->request.sequence;
        message.room.consumed_bytes = atomic_load(&work->progress.window.consumed_bytes);
        break;
    case SESSION_EVENT_RELEASED:
        message.kind = EVENT_RELEASED;
        message.sequence = work->request.sequence;
        break;
    case SESSION_EVENT_SUPERSEDED:
        message.kind = EVENT_SUPERSEDED;
        message.sequence = work->request.sequence;
        break;
    case SESSION_EVENT_PRUNED:
        message.kind = EVENT_PRUNED;
        break;
    case SESSION_EVENT_WARNING:
        message.kind = EVENT_WARNING;
        message.warning.message = event->warning->message;
        break;
    default:
        return;
    }
    client_send_event(trainer, &message);
}

/* The wait for other ranks counts as progress: it has its own timeout, with a better message than
 * the trainer's. */
static void send_progress(client *trainer)
{
    const job *work = session_current_job(trainer->opened);
    if (work == NULL || connection_unsent_bytes(&trainer->conn) > 0) {
        return;
    }
    const uint64_t activity = job_activity(work);
    if (activity == trainer->reported_activity) {
        return;
    }
    trainer->reported_activity = activity;
    const progress_event progress = {atomic_load(&work->progress.done_bytes),
                                     atomic_load(&work->progress.total_bytes)};
    client_send_event(
        trainer, &(event_message){EVENT_PROGRESS, work->request.sequence, .progress = progress});
}

void client_events_tick(const client_list *clients)
{
    client *each = NULL;
    TAILQ_FOREACH (each, &clients->all, link) {
        if (each->opened != NULL) {
            send_progress(each);
        }
    }
}
