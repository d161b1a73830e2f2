/* Whether checkpoints are safe: the one verdict behind status, its --check, and top. */
#ifndef CKPTD_CLI_NODE_HEALTH_H
#define CKPTD_CLI_NODE_HEALTH_H

#include "client/cli/node/discovery.h"
#include "client/cli/ui/line_buffer.h"

/* The worst comes first. Those up to RUN_OVERDUE fail a check. */
typedef enum run_state {
    RUN_FAILED,
    RUN_DAMAGED,
    RUN_OVERDUE,
    RUN_DIED,
    RUN_UNSAVED,
    RUN_OK,
    RUN_STOPPED,
    RUN_FINISHED,
    RUN_STATE_COUNT
} run_state;

typedef enum daemon_state {
    DAEMON_ANSWERED,
    DAEMON_AWAITED,
    DAEMON_IDLE,  /* a service that the first save will start */
    DAEMON_STALE, /* a socket with no daemon behind it */
    DAEMON_ABSENT,
    DAEMON_HUNG,
    DAEMON_REFUSED,
    DAEMON_BROKEN
} daemon_state;

/* A run and rank. */
typedef struct run_row {
    const daemon_answer *daemon;
    const cJSON *run;
    const char *path;
    uint64_t rank;
    run_state state;
    run_state worst; /* among the ranks of its run */
} run_row;

typedef struct health_report {
    const discovery *source;
    ARRAY(run_row) rows; /* the worst runs first, with the ranks of each together */
    bool is_safe;
    text_style style;
    buffer verdict; /* one sentence, not escaped */
} health_report;

/* It points into the discovery's answers. With a max_age_ms of 0 no run is overdue. */
health_report health_evaluate(const discovery *source, uint64_t max_age_ms);
void health_free(health_report *self);

daemon_state health_of_daemon(const daemon_answer *daemon);

const char *health_name(run_state state);
text_style health_style(run_state state);

#endif
