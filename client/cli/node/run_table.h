/* The table of runs that status and top show. */
#ifndef CKPTD_CLI_NODE_RUN_TABLE_H
#define CKPTD_CLI_NODE_RUN_TABLE_H

#include "client/cli/node/health.h"

/* A heading, and a line for each run and rank. Columns give way until the rest fit. A live table
 * has progress bars, and keeps their room so that it does not shift. */
void run_table_draw(canvas *page, const health *judged, bool is_live);

/* A line for each run's last error. */
void run_table_draw_errors(canvas *page, const health *judged);

#endif
