#include "daemon/monitor/session_log.h"

#include <inttypes.h>

#include "common/util/text.h"
#include "daemon/os/log.h"

static void log_outcome(const char *path, const job *work)
{
    const remove_request *removal = &work->request.removal;
    const commit_result *commit = &work->result.commit;
    if (work->state != JOB_DONE) {
        log_line(LOG_LEVEL_ERROR, "%s: %s", path, work->result.failure.message);
        return;
    }
    if (job_is_captured_file(work)) {
        return;
    }
    if (job_is_save(work)) {
        const char *lone = work->request.save.file.shown;
        log_line(LOG_LEVEL_INFO, "%s%s%s is durable: %s stored of %s in %" PRIu64 " ms",
                 lone != NULL ? lone : path, lone != NULL ? "" : "/",
                 lone != NULL ? "" : commit->name.text, text_size(commit->totals.stored_bytes).text,
                 text_size(commit->totals.raw_bytes).text, job_duration_ms(work));
    } else if (work->request.repeated) {
        return;
    } else if (removal->label != NULL) {
        log_line(LOG_LEVEL_INFO, "%s: the removal of %s is done", path, removal->label);
    } else {
        log_line(LOG_LEVEL_INFO, "%s: the removal of step %" PRId64 " is done", path,
                 removal->step);
    }
}

static void log_end(const session *ended)
{
    const char *cause = "";
    if (ended->ending == SESSION_ENDING_CRASHED) {
        cause = "; its trainer ended on an error";
    } else if (ended->ending == SESSION_ENDING_LOST) {
        cause = "; its trainer went without closing it";
    }
    log_line(cause[0] != '\0' ? LOG_LEVEL_WARNING : LOG_LEVEL_INFO,
             "%s: epoch %" PRIu64 " has ended%s", session_path(ended), ended->runner.id.epoch,
             cause);
}

void session_log_observe(const session_event *event)
{
    const session *source = event->source;
    switch (event->kind) {
    case SESSION_EVENT_ATTACHED:
        log_line(LOG_LEVEL_INFO, "%s: epoch %" PRIu64 " opened by pid %d", session_path(source),
                 source->runner.id.epoch, source->pid);
        break;
    case SESSION_EVENT_WARNING:
        log_line(LOG_LEVEL_WARNING, "%s", event->warning->message);
        break;
    case SESSION_EVENT_SETTLED:
        log_outcome(session_path(source), event->about);
        break;
    case SESSION_EVENT_DAMAGE:
        log_line(source->damaged_count > 0 ? LOG_LEVEL_WARNING : LOG_LEVEL_INFO,
                 "%s: checkpoints that are known to be damaged: %zu", session_path(source),
                 source->damaged_count);
        break;
    case SESSION_EVENT_ENDED:
        log_end(source);
        break;
    default:
        break;
    }
}
