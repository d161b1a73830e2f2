/* Putting off SIGINT, SIGTERM and SIGHUP until a command has cleaned up. */
#ifndef CKPTD_CLI_UI_SIGNALS_H
#define CKPTD_CLI_UI_SIGNALS_H

/* One that is ignored, as under nohup, stays so. A second one of a kind acts at once. */
void signals_defer(void);

/* Whether one has come. It serves as the library's `interrupted` hook. */
int signals_interrupted(void *user);

/* Ends the process with the signal that came, if any did. */
void signals_deliver(void);

#endif
