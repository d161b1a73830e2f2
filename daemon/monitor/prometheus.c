#include "daemon/monitor/prometheus.h"

#include <inttypes.h>
#include <string.h>

#include "common/util/text.h"

char *prometheus_escape(const char *text)
{
    buffer out = {0};
    buffer_append(&out, "", 0);
    for (; *text != '\0'; text++) {
        if (*text == '\n') {
            buffer_append_text(&out, "\\n");
        } else if (*text == '"' || *text == '\\') {
            buffer_printf(&out, "\\%c", *text);
        } else {
            buffer_append(&out, (unsigned char)*text < ' ' || *text == 0x7f ? "?" : text, 1);
        }
    }
    if (out.failed) {
        buffer_free(&out);
        return NULL;
    }
    text_repair_utf8(out.data);
    return out.data;
}

static void begin_family(buffer *out, const char *name, const char *help, const char *type)
{
    buffer_printf(out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

void prometheus_family(buffer *out, const char *name, const char *help)
{
    begin_family(out, name, help, strcmp(strrchr(name, '_'), "_total") == 0 ? "counter" : "gauge");
}

static void end_sample(buffer *out, uint64_t value, prometheus_unit unit)
{
    if (unit == UNIT_PLAIN) {
        buffer_printf(out, "} %" PRIu64 "\n", value);
    } else if (unit == UNIT_MS) {
        buffer_printf(out, "} %" PRIu64 ".%03" PRIu64 "\n", value / 1000, value % 1000);
    } else {
        buffer_printf(out, "} %" PRIu64 ".%06" PRIu64 "\n", value / 1000000, value % 1000000);
    }
}

void prometheus_sample(buffer *out, const char *name, const char *labels, uint64_t value,
                       prometheus_unit unit)
{
    buffer_append_text(out, name);
    buffer_append_text(out, "{");
    buffer_append_text(out, labels);
    end_sample(out, value, unit);
}

void prometheus_observe(histogram *self, uint64_t value_us)
{
    size_t bucket = 0;
    while (bucket < PROMETHEUS_BUCKETS && value_us > self->bounds_us[bucket]) {
        bucket++;
    }
    self->counts[bucket]++;
    self->sum_us += value_us;
}

void prometheus_histogram(buffer *out, const char *name, const char *help, const char *labels,
                          const histogram *self)
{
    begin_family(out, name, help, "histogram");
    uint64_t count = 0;
    for (size_t i = 0; i <= PROMETHEUS_BUCKETS; i++) {
        count += self->counts[i];
        if (i < PROMETHEUS_BUCKETS) {
            buffer_printf(out, "%s_bucket{%s,le=\"%g\"", name, labels,
                          (double)self->bounds_us[i] / 1e6);
        } else {
            buffer_printf(out, "%s_bucket{%s,le=\"+Inf\"", name, labels);
        }
        end_sample(out, count, UNIT_PLAIN);
    }
    buffer_printf(out, "%s_sum{%s", name, labels);
    end_sample(out, self->sum_us, UNIT_US);
    buffer_printf(out, "%s_count{%s", name, labels);
    end_sample(out, count, UNIT_PLAIN);
}
