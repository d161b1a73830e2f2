/* The state of a step as stock files: one lone file, or a captured folder. */
#ifndef CKPTD_TESTS_CRASH_STOCK_FILES_H
#define CKPTD_TESTS_CRASH_STOCK_FILES_H

#include "tests/crash/state.h"

/* In a capture, a file that the trainer writes and that is no side file. It holds the side file's
 * bytes. */
#define STOCK_FILES_NOTES "extra/notes"

/* Captures `expected` as a safetensors file, a side file, and a subfolder with a zip and the notes.
 * With JOB_RANK_0 in `flags` only the first two are written, and with JOB_RANK_1 the subfolder. */
ckptd_code stock_files_capture(ckptd *handle, int64_t step, unsigned flags,
                               const ckptd_save_options *options, ckptd_ticket *ticket,
                               ckptd_error *error);

/* Gives the tensors the names under which a reader finds them in such a capture. */
void stock_files_name_as_captured(state *wanted);

/* The paths of lone files. A step's promise has a bit for each that it was saved to. */
typedef enum lone_path {
    LONE_ZIP,
    LONE_SAFETENSORS,
    LONE_BESIDE,
    LONE_ELSEWHERE,
    LONE_COUNT
} lone_path;

#define STOCK_FILES_OTHER_FOLDER "copies"
extern const char *const stock_files_paths[LONE_COUNT];

/* `second` is LONE_COUNT for no second path. */
ckptd_code stock_files_save(ckptd *handle, int64_t step, lone_path first, lone_path second,
                            ckptd_ticket *ticket, ckptd_error *error);

#endif
