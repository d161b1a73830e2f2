/* What a path that a user gave turns out to be: a run, or one checkpoint's folder. */
#ifndef CKPTD_READER_SOURCE_H
#define CKPTD_READER_SOURCE_H

#include "common/repo/catalog.h"

/* How often a reader starts again because a writer pruned what it had chosen. */
#define SOURCE_MAX_ATTEMPTS 100

typedef struct source {
    folder top;
    bool is_run;
    catalog list; /* a sole checkpoint is one item, of zeros if its name gives no numbers */
} source;

/* Whatever the result, source_close must follow either. */
ckptd_code source_open(const char *path, source *opened, ckptd_error *error);
ckptd_code source_open_run(const folder *run, source *opened, ckptd_error *error);

/* As catalog_open and catalog_explain. */
ckptd_code source_open_item(const source *from, catalog_item item, folder *opened, manifest *parsed,
                            ckptd_error *error);
ckptd_code source_explain(const source *from, catalog_item item, const folder *opened,
                          ckptd_error *error);

/* The result points into `path` and `parsed`. */
ckptd_info source_describe(const char *path, catalog_item item, const manifest *parsed);

void source_close(source *opened);

#endif
