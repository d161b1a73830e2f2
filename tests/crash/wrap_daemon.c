/* Joins a test daemon to the driver that is to end it. */
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/ipc/client_events.h"
#include "daemon/server.h"
#include "tests/crash/inject.h"

WRAP(ckptd_code, server_run, const daemon_config *config, listener *sockets, ckptd_error *error)
{
    const char *path = getenv(CONTROL_VARIABLE);
    if (path == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "only the crash tests start this program");
    }
    own_side = SIDE_DAEMON;
    control_map(path);
    wrapper_publish_all();
    for (size_t i = 0; i < MAX_DAEMONS; i++) {
        pid_t vacant = 0;
        if (atomic_compare_exchange_strong(&shared->daemons[i], &vacant, getpid())) {
            return __real_server_run(config, sockets, error);
        }
    }
    return error_set(error, CKPTD_ERR_LIMIT, "too many test daemons have not been reaped");
}

/* On a busy machine, workers at low priority would make each of thousands of cases slow. */
WRAP(int, setpriority, __priority_which_t which, id_t who, int priority)
{
    (void)priority;
    return __real_setpriority(which, who, getpriority(PRIO_PROCESS, who));
}

/* The trainer may hear late, and by then later syncs could have made up for a missing one. */
WRAP(void, client_events_observe, const struct client_list *clients, const session_event *news)
{
    const int64_t step = news->kind == SESSION_EVENT_SETTLED ? job_step(news->about) : -1;
    if (step >= 0 && step < MAX_STEPS) {
        shared->promised.steps[step].announced = control_now();
    }
    __real_client_events_observe(clients, news);
}
