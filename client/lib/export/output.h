/* The folder of an export. Files are written in a hidden folder inside it, and then moved up. */
#ifndef CKPTD_LIB_EXPORT_OUTPUT_H
#define CKPTD_LIB_EXPORT_OUTPUT_H

#include "common/fs/file.h"

typedef struct output {
    folder top;
    folder draft;
    char draft_name[NAME_MAX + 1];
    bool is_adapter;
    bool force;
    ARRAY(const char *) expected; /* borrowed paths of the other files; "a/" is a folder */
} output;

#define OUTPUT_CLOSED ((output){.top.fd = -1, .draft.fd = -1})

bool output_expects(const output *out, const char *name);

/* Fill in is_adapter, force and expected first. Close it whatever the result. */
ckptd_code output_open(output *out, const char *path, const folder *checkpoint, ckptd_error *error);

/* Writes and syncs a whole file in the draft. */
ckptd_code output_write(const output *out, const char *name, const buffer *text,
                        ckptd_error *error);

/* A loader starts from the sole file of weights or from the index. The old one of those goes first
 * and the new one comes last, so that no crash leaves a mixture that loads. */
ckptd_code output_publish(const output *out, ckptd_error *error);

/* Removes the draft. */
void output_close(output *out);

#endif
