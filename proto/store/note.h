/* Small JSON files that ranks leave for each other in an epoch's folder. They need not survive a
 * crash, but are whole or absent. */
#ifndef CKPTD_STORE_NOTE_H
#define CKPTD_STORE_NOTE_H

#include "proto/base/folder.h"
#include "proto/base/json.h"

/* Deletes the tree. */
ckptd_code note_write(const folder *parent, const char *name, json_out *contents,
                      ckptd_error *error);

/* The caller deletes *contents. */
ckptd_code note_read(const folder *parent, const char *name, cJSON **contents, ckptd_error *error);

#endif
