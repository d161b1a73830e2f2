#include "tests/crash/workload.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/fs/folder.h"
#include "common/util/error.h"
#include "common/util/size.h"
#include "tests/crash/job.h"
#include "tests/crash/sandbox.h"
#include "tests/crash/stock_files.h"

enum { LAST_STEP = 9 };

typedef struct trainer {
    ckptd *handle;
    ckptd_ticket tickets[LAST_STEP + 1];
    unsigned failures;
} trainer;

static bool is_starved(void)
{
    return shared->planned.calls == CALL_MEMORY && shared->planned.for_good;
}

/* Whether the planned fault explains the failure, and the message says what it was. */
static bool is_excused(const ckptd_error *error)
{
    const fault *planned = &shared->planned;
    EXPECT(planned->does == EFFECT_FAIL && shared->hits > 0, "with no cause: %s", error->message);
    if (planned->calls == CALL_MEMORY) {
        EXPECT(error->code == CKPTD_ERR_NO_MEMORY || error->code == CKPTD_ERR_DAEMON ||
                   (is_starved() && error->code == CKPTD_ERR_INTERRUPTED),
               "a lack of memory is reported as %s: %s", ckptd_code_name(error->code),
               error->message);
        return true;
    }
    EXPECT(error->code == (planned->number == EIO ? CKPTD_ERR_IO : CKPTD_ERR_NO_SPACE) &&
               strstr(error->message, SANDBOX_DISK) != NULL &&
               strcasestr(error->message, strerror(planned->number)) != NULL,
           "the code, path or cause is wrong in %s: %s", ckptd_code_name(error->code),
           error->message);
    return true;
}

static bool note_failure(trainer *self, const ckptd_error *error)
{
    EXPECT(++self->failures == 1 || shared->planned.for_good, "one fault failed two calls: %s",
           error->message);
    return is_excused(error);
}

static bool save(trainer *self, int64_t step, unsigned flags)
{
    ckptd_error error;
    return job_save(self->handle, step, flags, &self->tickets[step], &error) == CKPTD_OK ||
           state_is_large(step) /* its ticket has the same failure */ || note_failure(self, &error);
}

static bool await(trainer *self, int64_t step)
{
    ckptd_error error;
    const ckptd_ticket ticket = self->tickets[step];
    if (ticket == 0 || job_wait(self->handle, step, ticket, &error) == CKPTD_OK) {
        return true;
    }
    ckptd_stats stats = CKPTD_STATS_INIT;
    ckptd_get_stats(self->handle, &stats);
    char pending[80];
    /* A daemon with no memory to take a commit in leaves that capture to recovery. */
    if ((shared->promised.steps[step].flags & JOB_CAPTURED) != 0 &&
        shared->planned.calls != CALL_MEMORY) {
        snprintf(pending, sizeof pending, SANDBOX_RUN "/.pending/%" PRIu64 "/step-%" PRId64 "-0",
                 stats.epoch, step);
    } else {
        snprintf(pending, sizeof pending, SANDBOX_RUN "/.pending/%" PRIu64 "/%" PRIu64, stats.epoch,
                 ticket);
    }
    EXPECT(shared->planned.for_good || access(pending, F_OK) != 0, "a failed save left %s",
           pending);
    return note_failure(self, &error);
}

static bool remove_behind(trainer *self, int64_t step, int64_t saving)
{
    ckptd_removal removal = CKPTD_REMOVAL_INIT;
    removal.step = step;
    ckptd_error error;
    ckptd_ticket ticket = 0;
    shared->promised.steps[step].removal_asked = control_now();
    const ckptd_code code = ckptd_remove(self->handle, &removal, &ticket, &error);
    PASS(await(self, saving));
    if (code == CKPTD_OK && ckptd_wait(self->handle, ticket, &error) == CKPTD_OK) {
        shared->promised.steps[step].removed = control_now();
        return true;
    }
    /* After a failed save it is cancelled, or would take the last checkpoint. */
    return self->failures > 0 || note_failure(self, &error);
}

static bool close_on(trainer *self, int64_t step)
{
    ckptd_error error;
    const ckptd_code code = ckptd_close(self->handle, &error);
    self->handle = NULL;
    if (code == CKPTD_OK && self->tickets[step] != 0) {
        job_note_durable(step);
    }
    return code == CKPTD_OK || note_failure(self, &error);
}

static bool open_run(trainer *self)
{
    ckptd_error error;
    /* A job whose start fails is started again. */
    for (int attempt = 0; self->handle == NULL && attempt < 2; attempt++) {
        PASS(job_open(SANDBOX_RUN, JOB_TIMEOUT_MS, &self->handle, &error) == CKPTD_OK ||
             note_failure(self, &error));
    }
    return true;
}

/* A lasting fault ends after a few failures, and the same handle must then save again. */
static bool save_once_healed(trainer *self, int64_t step, unsigned flags)
{
    sandbox_heal();
    if (is_starved()) {
        return close_on(self, 0);
    }
    ckptd_error error;
    EXPECT(job_save(self->handle, step, flags, &self->tickets[step], &error) == CKPTD_OK &&
               job_wait(self->handle, step, self->tickets[step], &error) == CKPTD_OK,
           "the save after the fault had ended: %s", error.message);
    return close_on(self, 0);
}

static bool is_beaten(const trainer *self)
{
    return shared->planned.for_good && self->failures > 0;
}

bool workload_train(void)
{
    trainer self = {0};
    PASS(open_run(&self));
    if (self.handle == NULL) {
        return true;
    }
    PASS(save(&self, 1, JOB_BEST) && save(&self, 2, 0) && await(&self, 1) && await(&self, 2));
    if (!is_beaten(&self)) {
        PASS(save(&self, 3, JOB_BEST) && remove_behind(&self, 3, 3));
    }
    if (is_beaten(&self)) {
        return save_once_healed(&self, 4, 0);
    }
    return save(&self, 4, JOB_MEMORY_ONLY) && save(&self, 5, JOB_MEMORY_ONLY) && close_on(&self, 5);
}

bool workload_train_named(void)
{
    static const unsigned flags[] = {0, JOB_NAMED | JOB_TWICE, JOB_NAMED | JOB_BEST,
                                     JOB_NAMED | JOB_TWICE, JOB_NAMED | JOB_BEST};
    trainer self = {0};
    PASS(open_run(&self));
    if (self.handle == NULL) {
        return true;
    }
    for (int64_t step = 1; step < (int64_t)COUNT_OF(flags); step++) {
        if (is_beaten(&self)) {
            return save_once_healed(&self, step, 0);
        }
        PASS(save(&self, step, flags[step]) && await(&self, step));
    }
    return close_on(&self, 0);
}

bool workload_capture(void)
{
    trainer self = {0};
    PASS(open_run(&self));
    if (self.handle == NULL) {
        return true;
    }
    PASS(save(&self, 1, JOB_CAPTURED | JOB_BEST) && save(&self, 2, JOB_CAPTURED | JOB_NAMED) &&
         await(&self, 1) && await(&self, 2));
    if (!is_beaten(&self)) {
        PASS(save(&self, 3, JOB_CAPTURED | JOB_BEST) && await(&self, 3));
    }
    return is_beaten(&self) ? save_once_healed(&self, 4, JOB_CAPTURED) : close_on(&self, 0);
}

static bool write_file(trainer *self, int64_t step, lone_path first, lone_path second)
{
    ckptd_error error;
    return stock_files_save(self->handle, step, first, second, &self->tickets[step], &error) ==
               CKPTD_OK ||
           state_is_large(step) || note_failure(self, &error);
}

/* The second folder is made durable, as the folder of a lone file is taken to be. */
static bool open_files(trainer *self)
{
    ckptd_error error;
    folder other;
    const side armed = shared->armed;
    sandbox_heal();
    EXPECT(folder_create(SANDBOX_DISK "/" STOCK_FILES_OTHER_FOLDER, &other, &error) == CKPTD_OK &&
               job_open_files(&self->handle, &error) == CKPTD_OK,
           "opening: %s", error.message);
    folder_close(&other);
    shared->armed = armed;
    return true;
}

bool workload_write_files(void)
{
    trainer self = {0};
    PASS(open_files(&self) && write_file(&self, 1, LONE_ZIP, LONE_COUNT) &&
         write_file(&self, 2, LONE_SAFETENSORS, LONE_COUNT) &&
         write_file(&self, 3, LONE_ZIP, LONE_ELSEWHERE) && await(&self, 1) && await(&self, 2) &&
         await(&self, 3));
    if (is_beaten(&self)) {
        sandbox_heal();
    }
    const unsigned failures = self.failures;
    const bool is_healed = shared->armed == SIDE_NONE;
    PASS(write_file(&self, 4, LONE_SAFETENSORS, LONE_BESIDE) && await(&self, 4));
    EXPECT(!is_healed || self.failures == failures, "a file failed after the fault had ended");
    return close_on(&self, 0);
}

bool workload_write_files_in_windows(void)
{
    trainer self = {0};
    PASS(open_files(&self) && write_file(&self, 8, LONE_ZIP, LONE_COUNT) && await(&self, 8));
    PASS(write_file(&self, LAST_STEP, LONE_ZIP, LONE_COUNT) && await(&self, LAST_STEP));
    ckptd_stats stats = CKPTD_STATS_INIT;
    ckptd_get_stats(self.handle, &stats);
    EXPECT(stats.saves_windowed == 1, "the large file did not go in windows");
    return close_on(&self, 0);
}

bool workload_train_in_windows(void)
{
    trainer self = {0};
    PASS(open_run(&self) && save(&self, 8, 0) && await(&self, 8));
    PASS(save(&self, LAST_STEP, 0) && await(&self, LAST_STEP));
    ckptd_stats stats = CKPTD_STATS_INIT;
    ckptd_get_stats(self.handle, &stats);
    EXPECT(stats.saves_windowed == 1, "the large save did not go in windows");
    return close_on(&self, 0);
}

bool workload_defer(void)
{
    trainer self = {0};
    sandbox_heal();
    PASS(open_run(&self) && save(&self, 1, 0) && await(&self, 1));
    shared->armed = SIDE_CLIENT;
    PASS(save(&self, 2, JOB_DEFERRED));
    sandbox_heal();
    return await(&self, 2) && save(&self, 3, JOB_DEFERRED) && close_on(&self, 3);
}

/* A rank may fail for want of the other's part, if that one knows the cause. Rank 1 is asked first,
 * since its word must hold whatever rank 0's daemon has yet to do, but for the names. */
static bool await_ranks(trainer *ranks, int64_t step)
{
    ckptd_error second;
    ckptd_error first;
    promise *made = &shared->promised.steps[step];
    second.code = ckptd_wait(ranks[1].handle, ranks[1].tickets[step], &second);
    const uint32_t told =
        second.code == CKPTD_OK && (made->flags & (JOB_BEST | JOB_NAMED)) == 0 ? control_now() : 0;
    made->durable = told;
    first.code = job_wait(ranks[0].handle, step, ranks[0].tickets[step], &first);
    made->durable = told != 0 ? told : made->durable;
    if (first.code == CKPTD_OK && second.code == CKPTD_OK) {
        return true;
    }
    const bool first_knows = first.code != CKPTD_OK && first.code != CKPTD_ERR_RANKS;
    return note_failure(&ranks[0], first_knows || second.code == CKPTD_OK ? &first : &second);
}

static bool train_ranks(unsigned kind)
{
    ckptd *handles[JOB_RANKS];
    ckptd_error error;
    EXPECT(job_open_ranks(SANDBOX_RUN, handles, &error) == CKPTD_OK, "opening: %s", error.message);
    trainer ranks[] = {{.handle = handles[0]}, {.handle = handles[1]}};
    const unsigned zero = kind | JOB_RANK_0;
    const unsigned one = kind | JOB_RANK_1;
    const unsigned first = JOB_BEST | JOB_NAMED;
    return save(&ranks[0], 1, first | zero) && save(&ranks[1], 1, first | one) &&
           save(&ranks[1], 2, one) && save(&ranks[0], 2, zero) && await_ranks(ranks, 1) &&
           await_ranks(ranks, 2) && save(&ranks[0], 3, JOB_NAMED | zero) &&
           save(&ranks[1], 3, JOB_NAMED | one) && await_ranks(ranks, 3) && close_on(&ranks[1], 0) &&
           close_on(&ranks[0], 0);
}

bool workload_train_ranks(void)
{
    return train_ranks(0);
}

bool workload_capture_ranks(void)
{
    return train_ranks(JOB_CAPTURED);
}

/* No fault of the reader's own may make it pass a checkpoint over. */
static bool is_newest(int64_t step)
{
    const side armed = shared->armed;
    sandbox_heal();
    ckptd_listing *listing = NULL;
    const size_t count =
        ckptd_list(SANDBOX_RUN, &listing, NULL) == CKPTD_OK ? ckptd_listing_count(listing) : 0;
    const int64_t newest = count == 0 ? 0 : ckptd_listing_get(listing, count - 1)->step;
    ckptd_listing_free(listing);
    shared->armed = armed;
    EXPECT(step == newest, "step %" PRId64 " was restored, not %" PRId64, step, newest);
    return true;
}

static ckptd_code verify_latest(int64_t *step, ckptd_error *error)
{
    ckptd_reader *reader = NULL;
    TRY(job_open_reader(SANDBOX_RUN, 0, &reader, error));
    *step = ckptd_reader_info(reader)->step;
    const ckptd_code code = ckptd_reader_verify(reader, error);
    ckptd_reader_close(reader);
    return code;
}

bool workload_resume(void)
{
    trainer self = {0};
    ckptd_error error;
    int64_t step = 0;
    if (job_open(SANDBOX_RUN, JOB_TIMEOUT_MS, &self.handle, &error) != CKPTD_OK) {
        return is_excused(&error);
    }
    PASS(job_restore(self.handle, &step, &error) == CKPTD_OK ? is_newest(step)
                                                             : is_excused(&error));
    PASS(verify_latest(&step, &error) == CKPTD_OK ? is_newest(step) : is_excused(&error));
    return close_on(&self, 0);
}
