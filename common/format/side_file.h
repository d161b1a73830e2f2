/* Side files: small files that lie in a checkpoint's folder as they are, such as config.json. */
#ifndef CKPTD_FORMAT_SIDE_FILE_H
#define CKPTD_FORMAT_SIDE_FILE_H

#include "common/format/checksum.h"
#include "common/fs/folder.h"
#include "common/store/store.h"

ckptd_code side_file_check_name(const char *name, ckptd_error *error);

/* Reads "file" from a line of an index. The name cannot lead out of the folder. */
const char *side_file_read_name(json_in *in, const cJSON *line);

/* Checks the side files of one save: names, their number and their size. */
ckptd_code side_file_check_all(const ckptd_file *files, size_t count, ckptd_error *error);

/* Writes and syncs one. Its data may be changing: the record is of what was written. */
ckptd_code side_file_write(const folder *save, const ckptd_file *source, file_record *record,
                           ckptd_error *error);

/* Checks one against exactly that record, and copies it to `data` unless that is NULL. */
ckptd_code side_file_read(store checkpoint, const char *name, const file_record *record, void *data,
                          ckptd_error *error);

#endif
