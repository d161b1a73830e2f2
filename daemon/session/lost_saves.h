/* Failures that nobody heard, because the trainer had died. The next job on the run is told. */
#ifndef CKPTD_DAEMON_SESSION_LOST_SAVES_H
#define CKPTD_DAEMON_SESSION_LOST_SAVES_H

#include "common/util/error.h"
#include "proto/message.h"

#define LOST_SAVES_KEPT 16

/* The newest few. Zeroed, it is empty. */
typedef struct lost_saves {
    struct {
        char key[MESSAGE_RUN_KEY_BYTES]; /* the client's name for the run's directory */
        ckptd_error failure;
    } items[LOST_SAVES_KEPT];
    unsigned next;
} lost_saves;

void lost_saves_keep(lost_saves *all, const char *key, const ckptd_error *failure);

/* The run's newest, worded for the next job; CKPTD_OK if there is none. It forgets them all. */
void lost_saves_take(lost_saves *all, const char *key, ckptd_error *failure);

#endif
