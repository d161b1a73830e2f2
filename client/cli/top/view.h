/* What top shows. */
#ifndef CKPTD_CLI_TOP_VIEW_H
#define CKPTD_CLI_TOP_VIEW_H

#include "client/cli/node/health.h"

#define VIEW_SAMPLES 60

/* How fast one daemon has been writing. */
typedef struct write_rates {
    address place;
    uint64_t pid;
    uint64_t time_ms;
    uint64_t written_bytes;
    uint64_t rates[VIEW_SAMPLES]; /* bytes a second, the newest last */
    bool has_rate;
} write_rates;

typedef struct view_state {
    ARRAY(write_rates) daemons; /* one for each of the discovery's answers */
    size_t scrolled;            /* lines that are above the screen; view_draw bounds it */
} view_state;

/* Takes the rates from answers that are new. Call it before each view_draw. */
void view_measure(view_state *self, const discovery *source);

/* With LINE_BUFFER_UNBOUNDED rows, it draws everything and no keys. */
void view_draw(view_state *self, const health_report *report, line_buffer *out, size_t rows);

#endif
