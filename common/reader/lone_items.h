/* Lone files as the items of a catalog, so that listing and choosing work as in a run. */
#ifndef CKPTD_READER_LONE_ITEMS_H
#define CKPTD_READER_LONE_ITEMS_H

#include "common/interop/lone_file.h"
#include "common/repo/catalog.h"

/* Adds the lone file at `path`. One that cannot be read is an item with a status. */
ckptd_code lone_items_add(const char *path, catalog *list, ckptd_error *error);

/* Fills an empty catalog with the lone files in a folder, as members in the order of their saves.
 */
ckptd_code lone_items_list(const folder *parent, catalog *list, ckptd_error *error);

/* Opens the item's file, and brings the item up to date, since the file may have been replaced. */
ckptd_code lone_items_open(const char *path, catalog_item *item, lone_file **opened,
                           ckptd_error *error);

#endif
