#include "daemon/monitor/metrics_export.h"

#include "common/util/clock.h"
#include "daemon/monitor/metrics.h"

enum { USUAL_INTERVAL_MS = 5000, SHORTEST_INTERVAL_MS = 500 };

static void write_file(metrics_export *self, uint64_t now_ms)
{
    buffer text = {0};
    metrics_write(self->view, &text);
    metrics_file_replace(self->file, &text);
    self->written_ms = now_ms;
    self->written_version = self->view->recorded->version;
}

ckptd_code metrics_export_start(metrics_export *self, const char *path, const daemon_view *view,
                                ckptd_error *error)
{
    *self = (metrics_export){.view = view};
    if (path[0] != '\0') {
        TRY(metrics_file_open(path, &self->file, error));
        write_file(self, clock_ms());
    }
    return CKPTD_OK;
}

void metrics_export_tick(metrics_export *self, uint64_t now_ms)
{
    if (self->file == NULL) {
        return;
    }
    const bool has_news = self->written_version != self->view->recorded->version;
    if (now_ms - self->written_ms >= (has_news ? SHORTEST_INTERVAL_MS : USUAL_INTERVAL_MS)) {
        write_file(self, now_ms);
    }
}

void metrics_export_stop(metrics_export *self)
{
    if (self->file != NULL) {
        metrics_file_close(self->file);
        self->file = NULL;
    }
}
