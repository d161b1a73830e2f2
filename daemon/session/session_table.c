#include "daemon/session/session_table.h"

#include <string.h>

#include "daemon/os/capacity.h"

void session_table_init(session_table *self, const session_services *services)
{
    *self = (session_table){.services = *services};
    TAILQ_INIT(&self->all);
}

session *session_table_find(const session_table *self, const open_request *opened)
{
    session *each = NULL;
    TAILQ_FOREACH (each, &self->all, link) {
        const writer_identity *id = &each->runner.id;
        if (each->state != SESSION_RELEASING && id->epoch == opened->epoch &&
            id->rank == opened->rank && strcmp(id->writer.text, opened->writer.text) == 0) {
            return each;
        }
    }
    return NULL;
}

ckptd_code session_table_check_room(const session_table *self, pid_t pid, ckptd_error *error)
{
    size_t own_count = 0;
    const session *each = NULL;
    TAILQ_FOREACH (each, &self->all, link) {
        own_count += each->pid == pid;
    }
    /* Processes in other pid namespaces all look like 0. */
    if (pid != 0 && own_count >= SERVER_MAX_SESSIONS / SERVER_SHARES) {
        return error_set(error, CKPTD_ERR_LIMIT, "one process may have %d runs open",
                         SERVER_MAX_SESSIONS / SERVER_SHARES);
    }
    if (self->count == SERVER_MAX_SESSIONS) {
        return error_set(error, CKPTD_ERR_LIMIT, "the daemon is at its limit of %d open runs",
                         SERVER_MAX_SESSIONS);
    }
    return CKPTD_OK;
}

void session_table_flush(session_table *self)
{
    session *each = NULL;
    TAILQ_FOREACH (each, &self->all, link) {
        session_flush(each);
    }
}

void session_table_poll_progress(session_table *self)
{
    session *each = NULL;
    TAILQ_FOREACH (each, &self->all, link) {
        session_poll_progress(each);
    }
}

uint64_t session_table_first_arrival(const session_table *self)
{
    uint64_t first = UINT64_MAX;
    const session *each = NULL;
    TAILQ_FOREACH (each, &self->all, link) {
        first = size_min(first, job_queue_first_arrival(&each->queue));
    }
    return first;
}

size_t session_table_count_jobs(const session_table *self)
{
    size_t count = 0;
    const session *each = NULL;
    TAILQ_FOREACH (each, &self->all, link) {
        count += each->queue.count + (each->queue.held != NULL);
    }
    return count;
}

uint64_t session_table_progress_mark(const session_table *self)
{
    static const uint64_t mixer = 1000003;
    uint64_t mark = 0;
    const session *each = NULL;
    TAILQ_FOREACH (each, &self->all, link) {
        mark = ((mark * mixer + each->queue.count) * mixer + each->task.activity + 1) * mixer;
        const job *work = session_current_job(each);
        if (work != NULL) {
            mark += job_activity(work);
        }
    }
    return mark;
}
