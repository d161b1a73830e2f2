/* What top shows. */
#ifndef CKPTD_CLI_TOP_VIEW_H
#define CKPTD_CLI_TOP_VIEW_H

#include "client/cli/node/health.h"

#define VIEW_SAMPLES 60

/* How fast one daemon has been writing. */
typedef struct meter {
    address place;
    uint64_t pid;
    uint64_t time_ms;
    uint64_t written_bytes;
    uint64_t rates[VIEW_SAMPLES]; /* bytes a second, the newest last */
    bool has_rate;
} meter;

typedef struct board {
    ARRAY(meter) meters; /* one for each of the survey's answers */
    size_t scrolled;     /* lines that are above the screen; view_draw bounds it */
} board;

/* Takes the rates from answers that are new. Call it before each view_draw. */
void view_measure(board *self, const survey *source);

/* With LINE_BUFFER_UNBOUNDED rows, it draws everything and no keys. */
void view_draw(board *self, const health *judged, canvas *page, size_t rows);

/* Says why a daemon has given no reply. */
void view_draw_silence(canvas *page, const answer *daemon);

#endif
