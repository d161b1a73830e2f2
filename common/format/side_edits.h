/* People edit a model's config, tokenizer and card by hand. A side file of such a name is editable:
 * it may differ from what the index lists. */
#ifndef CKPTD_FORMAT_SIDE_EDITS_H
#define CKPTD_FORMAT_SIDE_EDITS_H

#include "common/format/side_file.h"

/* Checks any side file. If it is editable and has other contents now, that is no damage: *record
 * becomes theirs, and *is_edited is set. One that is missing or has been emptied is damaged. */
ckptd_code side_edits_check(store checkpoint, const char *name, file_record *record,
                            bool *is_edited, ckptd_error *error);

/* Opens one that should have size_bytes, or any size that an edit may give it. */
ckptd_code side_edits_open(store checkpoint, const char *name, uint64_t size_bytes,
                           store_object *opened, ckptd_error *error);

#endif
