/* A handle's options, checked and with their defaults filled in. They never change once the run is
 * open, so any thread reads them without a lock. */
#ifndef CKPTD_LIB_BASE_CONFIG_H
#define CKPTD_LIB_BASE_CONFIG_H

#include "common/format/meta.h"

typedef struct handle_config {
    const char *run_path; /* for messages; the handle's own */
    ckptd_hooks hooks;
    uint64_t timeout_ms;
    ckptd_codec codec;
    ckptd_on_busy on_busy;
    ckptd_on_error on_error;
    unsigned copy_threads; /* which also fault slots in */
    unsigned read_threads; /* 0 leaves the choice to the reader */
    uint32_t rank;
    uint32_t ranks;
    retention_policy retention; /* its best_metric points here: */
    char best_metric[CKPTD_MAX_KEY_BYTES + 1];
} handle_config;

/* Sets all but run_path. The result points into itself, so it must not be copied. */
ckptd_code config_from_options(handle_config *config, const ckptd_options *options,
                               ckptd_error *error);

#endif
