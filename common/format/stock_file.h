/* A stock file is one that other tools read: safetensors, or the zip of torch.save. An index lists
 * it as a pack that has a path of its own, and whose chunks are the tensors' raw bytes. Any other
 * large file of a captured checkpoint is listed likewise, with no format and no chunks. */
#ifndef CKPTD_FORMAT_STOCK_FILE_H
#define CKPTD_FORMAT_STOCK_FILE_H

#include <sys/stat.h>

#include "common/format/checksum.h"
#include "common/format/names.h"

/* In a zip, the entries that are members, and the first of them. */
#define STOCK_FILE_MEMBER_PREFIX "%zip/"
#define STOCK_FILE_PICKLE STOCK_FILE_MEMBER_PREFIX "data.pkl"
/* Members that are to a lone zip what side files are to a checkpoint. Only an export reads them. */
#define STOCK_FILE_SIDE_PREFIX STOCK_FILE_MEMBER_PREFIX "files/"
#define STOCK_FILE_STORAGE_PREFIX "%storage/"

/* A pack's line. It points into the JSON that it was read from. */
typedef struct pack_line {
    uint32_t number;
    file_record record;
    const char *path; /* NULL for a pack of ckptd's own */
    ckptd_format format;
    const char *key;
    const char *stamp; /* only in a capture's record of one file; else "" */
} pack_line;

/* NULL for a number that is no format. */
const char *stock_file_format_name(uint64_t format);
/* Of the field "format"; CKPTD_NO_FORMAT if there is none. */
ckptd_format stock_file_read_format(json_in *in, const cJSON *object);

/* A path in a checkpoint, which neither leads out of it nor is one of the format's own names. */
ckptd_code stock_file_check_path(const char *path, ckptd_error *error);
ckptd_code stock_file_check_key(const char *key, ckptd_error *error);

/* That checked tensors can make a file of that format, in this order. */
ckptd_code stock_file_check_tensors(ckptd_format format, const ckptd_tensor *tensors, size_t count,
                                    ckptd_error *error);

/* Whether it is a zip's pickle or another such member, and none of the user's values. */
bool stock_file_is_member(const ckptd_entry *entry);

/* Whether it is a storage of a zip that has no key path, since no plain tensor is all of it. */
bool stock_file_is_bare_storage(const ckptd_entry *entry);

/* "model" for "model-00001-of-00002.safetensors" */
entry_name stock_file_default_key(const char *path);

/* A text that changes if the file is replaced or written to. */
short_name stock_file_stamp(const struct stat *status);

pack_line pack_line_read(json_in *in, const cJSON *object);

/* Of its file in the checkpoint. */
entry_name pack_line_name(const pack_line *line, uint32_t rank);

#endif
