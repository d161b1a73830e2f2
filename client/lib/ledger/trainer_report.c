#include "client/lib/ledger/trainer_report.h"

void trainer_report_accepted(trainer_report *self, uint64_t sequence, int64_t step)
{
    self->accepted_sequence = sequence;
    self->accepted_step = step;
    self->has_news = true;
}

void trainer_report_stall(trainer_report *self, uint64_t stall_ns)
{
    if (self->stall_count < TRAINER_REPORT_MAX_STALLS) {
        self->stalls_us[self->stall_count++] = stall_ns / 1000;
    }
    self->has_news = true;
}

void trainer_report_failure(trainer_report *self, uint64_t sequence, int64_t step,
                            const ckptd_error *cause)
{
    if (self->failure_count++ == 0 || sequence >= self->failed_sequence) {
        self->failed_sequence = sequence;
        self->failed_step = step;
        self->failure = *cause;
    }
    self->has_news = true;
}

void trainer_report_take(trainer_report *self, report_request *request)
{
    *request = (report_request){.busy_waits = self->totals.busy_waits,
                                .saves_skipped = self->totals.saves_skipped,
                                .stalls_us = self->stalls_us,
                                .stall_count = self->stall_count,
                                .accepted_sequence = self->accepted_sequence,
                                .accepted_step = self->accepted_step,
                                .failure_count = self->failure_count,
                                .failed_sequence = self->failed_sequence,
                                .failed_step = self->failed_step,
                                .failure = self->failure};
    self->has_news = false;
    self->stall_count = 0;
    self->failure_count = 0;
}
