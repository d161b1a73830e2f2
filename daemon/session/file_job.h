/* Puts one stock file in its place: a lone file durably, and a capture's with its record. */
#ifndef CKPTD_DAEMON_SESSION_FILE_JOB_H
#define CKPTD_DAEMON_SESSION_FILE_JOB_H

#include "daemon/pipeline/stock_writer.h"
#include "daemon/session/job.h"

/* `input` has all but its line. `run_path` is for messages. */
ckptd_code file_job_run(job *work, stock_writer_input *input, const char *run_path, uint32_t rank,
                        ckptd_error *error);

#endif
