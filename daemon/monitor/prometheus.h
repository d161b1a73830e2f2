/* Prometheus's text format, and its histograms. */
#ifndef CKPTD_DAEMON_MONITOR_PROMETHEUS_H
#define CKPTD_DAEMON_MONITOR_PROMETHEUS_H

#include <stdint.h>

#include "common/util/buffer.h"

#define PROMETHEUS_BUCKETS 17

/* The upper bounds of a histogram's buckets, rising. */
typedef uint64_t histogram_bounds_us[PROMETHEUS_BUCKETS];

/* With only its bounds set, it is empty. */
typedef struct histogram {
    const uint64_t *bounds_us;
    uint64_t counts[PROMETHEUS_BUCKETS + 1]; /* the last has no bound */
    uint64_t sum_us;
} histogram;

/* The unit that a value is kept in. Times are written as seconds. */
typedef enum prometheus_unit { UNIT_PLAIN, UNIT_MS, UNIT_US } prometheus_unit;

/* Text as it must stand between a label's quotes. The caller frees it; NULL if memory ran out. */
char *prometheus_escape(const char *text);

/* A name that ends in "_total" is a counter's, and any other a gauge's. */
void prometheus_family(buffer *out, const char *name, const char *help);
void prometheus_sample(buffer *out, const char *name, const char *labels, uint64_t value,
                       prometheus_unit unit);

void prometheus_observe(histogram *self, uint64_t value_us);

/* The whole family. */
void prometheus_histogram(buffer *out, const char *name, const char *help, const char *labels,
                          const histogram *self);

#endif
