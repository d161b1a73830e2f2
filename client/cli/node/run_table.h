/* The table of runs that status and top show, and the lines that both put below it. */
#ifndef CKPTD_CLI_NODE_RUN_TABLE_H
#define CKPTD_CLI_NODE_RUN_TABLE_H

#include "client/cli/node/health.h"

/* A heading, and a line for each run and rank. Columns give way until the rest fit. A live table
 * has progress bars, and keeps their room so that it does not shift. */
void run_table_draw(line_buffer *out, const health_report *report, bool is_live);

/* A line for each run's last error. */
void run_table_draw_errors(line_buffer *out, const health_report *report);

/* A line that says why a daemon has given no reply. */
void run_table_draw_unanswered(line_buffer *out, const daemon_answer *daemon);

#endif
