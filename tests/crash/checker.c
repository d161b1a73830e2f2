#include "tests/crash/checker.h"

#include <glob.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/fs/file.h"
#include "common/util/size.h"
#include "tests/crash/job.h"
#include "tests/crash/sandbox.h"
#include "tests/crash/stock_files.h"

static const struct {
    const char *text;
    unsigned flag; /* of the saves that take it */
} names[] = {{JOB_LABEL, JOB_BEST}, {JOB_NAME, JOB_NAMED}, {JOB_SECOND_NAME, JOB_TWICE}};

/* What a run holds. */
typedef struct survey {
    int64_t newest;
    int64_t holders[COUNT_OF(names)]; /* the step that each name leads to, or 0 */
    uint64_t commits[MAX_STEPS];      /* by step; 0 if it is not listed */
} survey;

bool checker_finds_whole(const char *path, int64_t *step)
{
    ckptd_error error;
    ckptd_reader *reader = NULL;
    const bool whole = job_open_reader(path, 0, &reader, &error) == CKPTD_OK &&
                       ckptd_reader_verify(reader, &error) == CKPTD_OK &&
                       job_read(reader, step, &error) == CKPTD_OK;
    ckptd_reader_close(reader);
    EXPECT(whole, "%s does not restore: %s", path, error.message);
    return true;
}

static bool check_whole(const ckptd_info *info)
{
    EXPECT(info->status == CKPTD_OK, "a listed checkpoint is unreadable: %s", info->problem);
    int64_t step = 0;
    PASS(checker_finds_whole(info->path, &step));
    char notes[SIDE_BYTES + 1];
    state_make(&expected, info->step, (uint64_t)info->step); /* a reader follows a moving name */
    EXPECT(info->kind != CKPTD_CAPTURED ||
               (file_peek(sandbox_join(info->path, STOCK_FILES_NOTES).text, notes, sizeof notes) ==
                    SIDE_BYTES &&
                memcmp(notes, expected.side, SIDE_BYTES) == 0),
           "%s has the wrong notes", info->path);
    return true;
}

static bool note_listed(const ckptd_info *info, survey *seen)
{
    PASS(check_whole(info));
    EXPECT(info->step < MAX_STEPS && shared->promised.steps[info->step].tried != 0,
           "%s was never saved", info->path);
    EXPECT(info->membership == CKPTD_MEMBER, "%s is no member of its run", info->path);
    const bool has_label = info->label_count > 0;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (names[i].flag == JOB_BEST ? has_label
                                      : strcmp(strrchr(info->path, '/') + 1, names[i].text) == 0) {
            seen->holders[i] = info->step;
        }
    }
    if (info->duplicate_of != NULL) {
        return true;
    }
    EXPECT(info->step > seen->newest, "%s was committed twice, or out of order", info->path);
    seen->newest = info->step;
    seen->commits[info->step] = info->commit;
    return true;
}

static bool take_survey(const char *run, survey *seen)
{
    memset(seen, 0, sizeof *seen);
    ckptd_error error;
    ckptd_listing *listing = NULL;
    const ckptd_code code = ckptd_list(run, &listing, &error);
    if (code == CKPTD_ERR_NOT_FOUND && access(run, F_OK) != 0) {
        return true;
    }
    EXPECT(code == CKPTD_OK, "listing: %s", error.message);
    bool fine = true;
    for (size_t i = 0; fine && i < ckptd_listing_count(listing); i++) {
        fine = note_listed(ckptd_listing_get(listing, i), seen);
    }
    ckptd_listing_free(listing);
    return fine;
}

static bool check_promises(const survey *seen, bool recovered)
{
    unsigned newer = 0; /* that retention may have counted */
    for (int64_t step = MAX_STEPS - 1; step > 0; step--) {
        const promise *made = &shared->promised.steps[step];
        const bool listed = seen->commits[step] != 0;
        const bool may_be_gone =
            newer >= JOB_KEEP_LAST || (made->removal_asked != 0 && seen->newest != 0);
        EXPECT(listed || made->durable == 0 || may_be_gone,
               "step %" PRId64 " was acknowledged, and is lost", step);
        EXPECT(!recovered || made->staged == 0 || seen->newest >= step,
               "step %" PRId64 " was staged, and is lost", step);
        EXPECT(!listed || made->removed == 0, "step %" PRId64 " was removed, and is back", step);
        newer += listed || made->removal_asked != 0;
    }
    return true;
}

/* The step that a reader gets by that name, or 0 if nothing has it. */
static bool follow_name(const char *run, const char *name, int64_t *step)
{
    const sandbox_path path = sandbox_join(run, name);
    ckptd_error error;
    ckptd_reader *reader = NULL;
    struct stat status;
    *step = 0;
    if (job_open_reader(path.text, 0, &reader, &error) == CKPTD_OK) {
        *step = ckptd_reader_info(reader)->step;
        ckptd_reader_close(reader);
    }
    EXPECT(*step != 0 || lstat(path.text, &status) != 0, "'%s' leads to nothing: %s", name,
           error.message);
    return true;
}

/* Until recovery, a name may be on its way to a checkpoint that was not acknowledged. Only our own
 * readers find it then. */
static bool check_name(const char *run, const survey *seen, size_t which, bool recovered)
{
    const char *name = names[which].text;
    const unsigned flag = names[which].flag;
    int64_t reached = 0;
    PASS(follow_name(run, name, &reached));
    EXPECT(reached == 0 || (shared->promised.steps[reached].flags & flag) != 0,
           "'%s' leads to step %" PRId64 ", which never had it", name, reached);
    const bool is_under_way = !recovered && shared->promised.steps[seen->newest].durable == 0;
    const int64_t holder = is_under_way ? reached : seen->holders[which];
    for (int64_t step = MAX_STEPS - 1; step > holder; step--) {
        const promise *made = &shared->promised.steps[step];
        if ((made->flags & flag) == 0) {
            continue;
        }
        if (made->removal_asked != 0 ||
            (flag != JOB_BEST && seen->commits[step] == 0 && step < seen->newest)) {
            break; /* it took the name with it */
        }
        const bool owed =
            made->durable != 0 || (recovered && seen->commits[step] != 0 && made->failed == 0);
        EXPECT(!owed, "'%s' is at step %" PRId64 ", and should have moved to %" PRId64, name,
               holder, step);
    }
    return true;
}

static bool check_contents(const char *run, survey *seen, bool recovered)
{
    PASS(take_survey(run, seen) && check_promises(seen, recovered));
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        PASS(check_name(run, seen, i, recovered));
    }
    return true;
}

bool checker_finds_none(const char *run, const char *pattern)
{
    glob_t found;
    const int result = glob(sandbox_join(run, pattern).text, 0, NULL, &found);
    if (result != GLOB_NOMATCH) {
        complain("%s is left over", result == 0 ? found.gl_pathv[0] : "(glob failed)");
    }
    globfree(&found);
    return result == GLOB_NOMATCH;
}

bool checker_finds_no_leftovers(const char *run)
{
    return checker_finds_none(run, ".pending/*/*/") && checker_finds_none(run, "*/.draft-*") &&
           checker_finds_none(run, "*.stock*");
}

static bool check_first_recovery(const char *run, survey *seen)
{
    ckptd_error error;
    ckptd *handle = NULL;
    EXPECT(job_open(run, JOB_TIMEOUT_MS, &handle, &error) == CKPTD_OK, "recovery: %s",
           error.message);
    const bool fine = check_contents(run, seen, true) && checker_finds_no_leftovers(run) &&
                      checker_finds_none(run, ".pending/*.fenced");
    EXPECT(ckptd_close(handle, &error) == CKPTD_OK, "closing: %s", error.message);
    return fine;
}

static bool check_resuming(const char *run, ckptd *handle, const survey *before)
{
    static survey after;
    PASS(take_survey(run, &after));
    EXPECT(memcmp(before, &after, sizeof after) == 0, "a second recovery changed the run");
    ckptd_error error;
    int64_t step = 0;
    EXPECT(job_restore(handle, &step, &error) == CKPTD_OK, "restoring: %s", error.message);
    EXPECT(step == before->newest, "step %" PRId64 " was restored, not the newest", step);
    do {
        step++;
    } while (state_is_large(step) || shared->promised.steps[step].removal_asked != 0);
    ckptd_ticket ticket = 0;
    EXPECT(job_save(handle, step, 0, &ticket, &error) == CKPTD_OK &&
               job_wait(handle, step, ticket, &error) == CKPTD_OK,
           "a new save: %s", error.message);
    return check_contents(run, &after, true);
}

bool checker_run_beside_daemon(const char *run)
{
    static survey seen;
    PASS(check_first_recovery(run, &seen));
    ckptd_error error;
    ckptd *handle = NULL;
    EXPECT(job_open(run, JOB_TIMEOUT_MS, &handle, &error) == CKPTD_OK, "second recovery: %s",
           error.message);
    const bool fine = check_resuming(run, handle, &seen);
    EXPECT(ckptd_close(handle, &error) == CKPTD_OK, "closing: %s", error.message);
    return fine && sandbox_reap_daemons(0);
}

bool checker_run(const char *run)
{
    static survey seen;
    return check_contents(run, &seen, false) && checker_run_beside_daemon(run);
}

bool checker_run_on_sandbox(void)
{
    return checker_run(SANDBOX_RUN);
}
