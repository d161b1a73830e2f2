#include "client/lib/base/config.h"

#include <stdio.h>

#include "common/util/thread.h"
#include "proto/message.h"

enum { MAX_COPY_THREADS = 8 }; /* more do not add memory bandwidth */

static ckptd_code check_rank(const ckptd_options *options, uint32_t ranks, ckptd_error *error)
{
    if (ranks > CKPTD_MAX_RANKS) {
        return error_set(error, CKPTD_ERR_LIMIT, "world_size is %u, and the limit is %d", ranks,
                         CKPTD_MAX_RANKS);
    }
    if (options->rank >= ranks) {
        return error_set(error, CKPTD_ERR_INVALID, "there is no rank %u in a world of %u",
                         options->rank, ranks);
    }
    if ((options->rank == 0) != (options->epoch == 0)) {
        return error_set(
            error, CKPTD_ERR_INVALID,
            "rank 0 is given no epoch, and every other rank the ckptd_epoch of rank 0's handle");
    }
    if (ranks > 1 && options->on_busy == CKPTD_BUSY_SKIP) {
        return error_set(
            error, CKPTD_ERR_INVALID,
            "skipping saves is for one rank only, since ranks would choose differently");
    }
    return CKPTD_OK;
}

ckptd_code config_from_options(handle_config *config, const ckptd_options *options,
                               ckptd_error *error)
{
    if (message_codec_name(options->codec) == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "%u is no codec", options->codec);
    }
    if ((unsigned)options->best_mode > CKPTD_MAX || (unsigned)options->on_busy > CKPTD_BUSY_SKIP ||
        (unsigned)options->on_error > CKPTD_ERROR_WARN) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "best_mode, on_busy or on_error has no known value");
    }
    config->retention = (retention_policy){.keep_last = options->keep_last,
                                           .keep_every = options->keep_every,
                                           .keep_best = options->keep_best,
                                           .best_metric = options->best_metric,
                                           .best_is_max = options->best_mode == CKPTD_MAX};
    TRY(meta_check_policy(&config->retention, error));
    if (options->best_metric != NULL) {
        snprintf(config->best_metric, sizeof config->best_metric, "%s", options->best_metric);
        config->retention.best_metric = config->best_metric;
    }

    config->rank = options->rank;
    config->ranks = options->world_size != 0 ? options->world_size : 1;
    TRY(check_rank(options, config->ranks, error));

    config->hooks = options->hooks;
    config->timeout_ms = options->timeout_ms != 0 ? options->timeout_ms : MESSAGE_USUAL_TIMEOUT_MS;
    config->codec = options->codec;
    config->on_busy = options->on_busy;
    config->on_error = options->on_error;
    config->read_threads = options->threads;
    config->copy_threads = (unsigned)size_min(options->threads, THREAD_MAX_TEAM);
    if (options->threads == 0) {
        config->copy_threads = (unsigned)size_min(thread_cpu_count(), MAX_COPY_THREADS);
    }
    return CKPTD_OK;
}
