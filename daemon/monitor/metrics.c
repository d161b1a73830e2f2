#include "daemon/monitor/metrics.h"

#include <stdlib.h>

#include "common/util/clock.h"

#define ABSENT UINT64_MAX /* which a step of -1 becomes */

typedef struct metric {
    const char *name;
    const char *help;
    uint64_t value;
    prometheus_unit unit;
} metric;

enum { RUN_METRICS = 19 };

typedef struct run_series {
    metric all[RUN_METRICS];
} run_series;

/* Monotonic milliseconds as those since 1970. The offset is taken at full precision, so that a
 * moment keeps its value from one scrape to the next. */
static uint64_t since_1970_ms(uint64_t time_ms, uint64_t offset_ns)
{
    return (time_ms * NS_PER_MS + offset_ns) / NS_PER_MS;
}

static run_series describe_run(const run_stats *each, uint64_t offset_ns)
{
    const session *live = each->live;
    const uint64_t durable_ms =
        each->last_durable.step < 0 ? ABSENT : since_1970_ms(each->last_durable.time_ms, offset_ns);
    const uint64_t unsaved_ms =
        run_stats_is_exposed(each) ? since_1970_ms(each->unsaved_since_ms, offset_ns) : ABSENT;
    return (run_series){{
        {"ckptd_run_open", "Whether the run is open.", live != NULL, UNIT_PLAIN},
        {"ckptd_run_died", "Whether the trainer was killed or ended on an error.",
         each->ending == RUN_STATS_DIED, UNIT_PLAIN},
        {"ckptd_run_failing", "Whether a save failed and no later one is durable.",
         run_stats_is_failing(each), UNIT_PLAIN},
        {"ckptd_run_damaged_checkpoints", "Kept checkpoints that are known to be damaged.",
         live != NULL && each->rank == 0 ? live->damaged_count : ABSENT, UNIT_PLAIN},
        {"ckptd_run_last_accepted_step", "The last step that a save call accepted.",
         (uint64_t)each->last_accepted_step, UNIT_PLAIN},
        {"ckptd_run_last_staged_step", "The last step that reached the daemon.",
         (uint64_t)each->last_staged_step, UNIT_PLAIN},
        {"ckptd_run_last_durable_step", "The last step that became durable.",
         (uint64_t)each->last_durable.step, UNIT_PLAIN},
        {"ckptd_run_last_durable_timestamp_seconds", "When the last save became durable.",
         durable_ms, UNIT_MS},
        {"ckptd_run_last_stored_bytes", "The size on disk of the last durable save.",
         each->saves_durable == 0 ? ABSENT : each->last_durable.stored_bytes, UNIT_PLAIN},
        {"ckptd_run_last_new_bytes", "How much of that was written rather than linked.",
         each->saves_durable == 0 ? ABSENT : each->last_durable.new_bytes, UNIT_PLAIN},
        {"ckptd_run_unsaved_since_timestamp_seconds",
         "Since when the job has worked without a checkpoint.", unsaved_ms, UNIT_MS},
        {"ckptd_run_queued", "Saves and removals that are waiting or under way.",
         live == NULL ? 0 : live->queue.count, UNIT_PLAIN},
        {"ckptd_run_granted_bytes", "Memory granted for the run's slots.",
         live == NULL ? 0 : reservation_bytes(&live->reserved), UNIT_PLAIN},
        {"ckptd_run_saves_durable_total", "Saves that became durable.", each->saves_durable,
         UNIT_PLAIN},
        {"ckptd_run_saves_failed_total", "Saves that failed, in the daemon or in the trainer.",
         each->saves_failed, UNIT_PLAIN},
        {"ckptd_run_saves_skipped_total", "Saves that were skipped for want of a free slot.",
         each->saves_skipped, UNIT_PLAIN},
        {"ckptd_run_busy_waits_total", "Saves that waited for a free slot.", each->busy_waits,
         UNIT_PLAIN},
        {"ckptd_run_written_bytes_total", "Raw bytes written.", recorder_run_bytes(each),
         UNIT_PLAIN},
        {"ckptd_run_stall_seconds_total",
         "Time that the trainer spent in save calls and their fences.", each->total_stall_us,
         UNIT_US},
    }};
}

static void write_runs(const run_stats_list *records, const char *labels, uint64_t offset_ns,
                       buffer *out)
{
    /* A family's series must stand together, so each gathers its own. */
    buffer families[RUN_METRICS] = {{0}};
    for (size_t i = 0; i < records->count; i++) {
        const run_stats *each = records->items[i];
        buffer own = {0};
        buffer_printf(&own, "%s,run=\"%s\",rank=\"%u\"", labels, each->label, each->rank);
        if (each->twin > 1) {
            buffer_printf(&own, ",twin=\"%u\"", each->twin);
        }
        const run_series series = describe_run(each, offset_ns);
        for (size_t j = 0; j < RUN_METRICS && !own.failed; j++) {
            const metric *one = &series.all[j];
            if (one->value != ABSENT) {
                prometheus_sample(&families[j], one->name, own.data, one->value, one->unit);
            }
        }
        out->failed |= own.failed;
        buffer_free(&own);
    }
    static const run_stats blank;
    const run_series named = describe_run(&blank, 0);
    for (size_t j = 0; j < RUN_METRICS; j++) {
        prometheus_family(out, named.all[j].name, named.all[j].help);
        if (families[j].size > 0) {
            buffer_append(out, families[j].data, families[j].size);
        }
        out->failed |= families[j].failed;
        buffer_free(&families[j]);
    }
}

static void write_daemon(const daemon_view *view, const char *labels, uint64_t offset_ns,
                         buffer *out)
{
    const recorder *self = view->recorded;
    const metric all[] = {
        {"ckptd_start_timestamp_seconds", "When the daemon started.",
         since_1970_ms(view->started_ms, offset_ns), UNIT_MS},
        {"ckptd_metrics_timestamp_seconds", "When these metrics were made.", clock_wall_ms(),
         UNIT_MS},
        {"ckptd_draining", "Whether the daemon is stopping.", server_is_stopping(*view->state),
         UNIT_PLAIN},
        {"ckptd_connections", "Open connections.", *view->connection_count, UNIT_PLAIN},
        {"ckptd_runs", "Open runs, counting each rank.", self->session_count, UNIT_PLAIN},
        {"ckptd_memory_budget_bytes", "Memory that slots may take.", view->memory->limit_bytes,
         UNIT_PLAIN},
        {"ckptd_memory_granted_bytes", "Memory granted to open runs.", view->memory->granted_bytes,
         UNIT_PLAIN},
        {"ckptd_memory_held_bytes", "Memory held for the restart of dead trainers.",
         view->memory->cache->size_bytes, UNIT_PLAIN},
        {"ckptd_saves_durable_total", "Saves of all runs that became durable.", self->saves_durable,
         UNIT_PLAIN},
        {"ckptd_saves_failed_total", "Saves of all runs that failed.", self->saves_failed,
         UNIT_PLAIN},
        {"ckptd_written_bytes_total", "Raw bytes written for all runs.",
         recorder_daemon_bytes(self), UNIT_PLAIN},
        {"ckptd_watchers_dropped_total", "Watchers that were dropped for reading too slowly.",
         *view->watchers_dropped, UNIT_PLAIN},
    };
    prometheus_family(out, "ckptd_info", "The daemon's version, and how it was started.");
    buffer_printf(out, "ckptd_info{%s,version=\"" CKPTD_VERSION "\",kind=\"%s\"} 1\n", labels,
                  view->identity.kind);
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        prometheus_family(out, all[i].name, all[i].help);
        prometheus_sample(out, all[i].name, labels, all[i].value, all[i].unit);
    }
    prometheus_histogram(out, "ckptd_stall_seconds",
                         "Time that a trainer spent in a save call and its fence.", labels,
                         &self->stalls);
    prometheus_histogram(out, "ckptd_time_to_durable_seconds",
                         "Time from a save's staging until it was durable.", labels,
                         &self->times_to_durable);
}

void metrics_write(const daemon_view *view, buffer *out)
{
    char *user = prometheus_escape(view->user);
    char *socket = prometheus_escape(view->socket_path);
    buffer labels = {.failed = user == NULL || socket == NULL};
    if (!labels.failed) {
        buffer_printf(&labels, "user=\"%s\",socket=\"%s\"", user, socket);
    }
    if (!labels.failed) {
        const uint64_t offset_ns = clock_read_ns(CLOCK_REALTIME) - clock_ns();
        write_daemon(view, labels.data, offset_ns, out);
        write_runs(&view->recorded->runs, labels.data, offset_ns, out);
    }
    out->failed |= labels.failed;
    buffer_free(&labels);
    free(socket);
    free(user);
}
