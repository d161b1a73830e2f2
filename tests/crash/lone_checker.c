#include "tests/crash/lone_checker.h"

#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "tests/crash/checker.h"
#include "tests/crash/job.h"
#include "tests/crash/sandbox.h"
#include "tests/crash/stock_files.h"

enum { NEW_STEP = 20, TWO_HOURS_S = 7200 };

#define OTHER_FOLDER SANDBOX_DISK "/" STOCK_FILES_OTHER_FOLDER

static bool was_saved_to(int64_t step, lone_path where)
{
    const promise *made = &shared->promised.steps[step];
    return made->tried != 0 && (made->flags & 1U << where) != 0;
}

/* The step is 0 if nothing is there. */
static bool read_path(lone_path where, int64_t *step)
{
    const char *path = stock_files_paths[where];
    *step = 0;
    if (access(path, F_OK) != 0) {
        return true;
    }
    PASS(checker_finds_whole(path, step));
    EXPECT(*step < MAX_STEPS && was_saved_to(*step, where),
           "%s holds step %" PRId64 ", which was never saved there", path, *step);
    return true;
}

static bool check_paths(void)
{
    int64_t held[LONE_COUNT];
    int64_t newest = 0;
    for (lone_path where = 0; where < LONE_COUNT; where++) {
        PASS(read_path(where, &held[where]));
        newest = held[where] > newest ? held[where] : newest;
    }
    const bool none_failed = shared->planned.calls == 0 || shared->planned.does != EFFECT_FAIL;
    for (lone_path where = 0; where < LONE_COUNT; where++) {
        for (int64_t step = held[where] + 1; step < MAX_STEPS; step++) {
            if (!was_saved_to(step, where)) {
                continue;
            }
            EXPECT(shared->promised.steps[step].durable == 0,
                   "step %" PRId64 " was acknowledged, and is not in %s", step,
                   stock_files_paths[where]);
            EXPECT(!none_failed || step >= newest,
                   "step %" PRId64 " has appeared, and %s lacks step %" PRId64, newest,
                   stock_files_paths[where], step);
        }
    }
    return true;
}

/* A hidden folder whose lock was never signed is left alone for an hour. */
static bool age_unsigned_leftovers(const char *parent)
{
    glob_t left;
    bool fine = true;
    const bool has_any = glob(sandbox_join(parent, ".ckptd-work-*").text, 0, NULL, &left) == 0;
    for (size_t i = 0; has_any && i < left.gl_pathc; i++) {
        const struct timespec then = {.tv_sec = time(NULL) - TWO_HOURS_S};
        struct stat status;
        if (stat(sandbox_join(left.gl_pathv[i], ".live").text, &status) != 0 ||
            status.st_size == 0) {
            fine &= utimensat(AT_FDCWD, left.gl_pathv[i], (struct timespec[]){then, then}, 0) == 0;
        }
    }
    globfree(&left);
    EXPECT(fine, "cannot set the time of what is left in %s", parent);
    return true;
}

static bool save_again(void)
{
    ckptd_error error;
    ckptd *handle = NULL;
    ckptd_ticket ticket = 0;
    EXPECT(job_open_files(&handle, &error) == CKPTD_OK, "opening: %s", error.message);
    const bool is_saved =
        stock_files_save(handle, NEW_STEP, LONE_ZIP, LONE_ELSEWHERE, &ticket, &error) == CKPTD_OK &&
        job_wait(handle, NEW_STEP, ticket, &error) == CKPTD_OK;
    ckptd_close(handle, NULL);
    EXPECT(is_saved, "a new file: %s", error.message);
    int64_t steps[2];
    PASS(read_path(LONE_ZIP, &steps[0]) && read_path(LONE_ELSEWHERE, &steps[1]));
    EXPECT(steps[0] == NEW_STEP && steps[1] == NEW_STEP, "the new file is not at its paths");
    return true;
}

bool lone_checker_run(void)
{
    PASS(check_paths());
    mkdir(OTHER_FOLDER, 0700); /* power may have been lost before the trainer had made it */
    return age_unsigned_leftovers(SANDBOX_DISK) && age_unsigned_leftovers(OTHER_FOLDER) &&
           save_again() && checker_finds_none(SANDBOX_DISK, ".[!.]*") &&
           checker_finds_none(OTHER_FOLDER, ".[!.]*") && sandbox_reap_daemons(0);
}
