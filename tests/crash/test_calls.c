/* Fails or kills at the Nth call, for each N until the workload no longer gets that far. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/util/size.h"
#include "tests/crash/checker.h"
#include "tests/crash/lone_checker.h"
#include "tests/crash/sandbox.h"
#include "tests/crash/tests.h"
#include "tests/crash/workload.h"
#include "tests/crash/wrapper.h"

#define CALL_SPACE (CALL_GROWS | CALL_SYNC)

typedef struct sweep {
    fault planned;
    unsigned daemon_stride; /* in CI; 0 for a sweep that is not run on that side */
    unsigned client_stride;
} sweep;

typedef struct scene {
    const char *name;
    side where;
    bool (*life)(void);
    const history *past; /* if not NULL, the life begins on this one's wreck */
    wreck moment;
    bool (*check)(void);
} scene;

static bool run_case(const scene *place, const fault *planned, uint64_t at)
{
    PASS(place->past == NULL ? sandbox_reset() : history_wreck(place->past, place->moment));
    sandbox_arm(place->where, planned, at);
    PASS(sandbox_run_trainer(place->life));
    sandbox_heal();
    if (planned->does == EFFECT_KILL_BOTH && shared->hits > 0) {
        PASS(sandbox_reap_daemons(SIGKILL));
    }
    /* A trainer that gave up on a starved daemon may have left saves with it. */
    const bool at_work = planned->calls == CALL_MEMORY && planned->for_good;
    shared->real_time = at_work && place->where == SIDE_DAEMON;
    const bool fine = shared->real_time ? checker_run_beside_daemon(SANDBOX_RUN) : place->check();
    shared->real_time = false;
    return fine;
}

/* How many calls there are depends on the timing of threads and daemons, so one life that ends
 * before the Nth call must not end the sweep. */
enum { MISSES_TO_END = 3 };

static bool run_scene(const scene *place, const fault *planned, unsigned usual, uint64_t *cases)
{
    const unsigned stride = effort_stride(usual);
    uint64_t at = 1 + (asked.seed - 1 + place->moment) % stride;
    for (unsigned misses = 0; misses < MISSES_TO_END;) {
        if (!run_case(place, planned, at)) {
            printf("%s, %s (moment %d), at call %" PRIu64 "\n", planned->name, place->name,
                   place->moment, at);
            return false;
        }
        if (shared->hits == 0) {
            misses++;
            continue;
        }
        ++*cases;
        if (planned->does == EFFECT_STUTTER) {
            break;
        }
        misses = 0;
        at += stride;
    }
    return true;
}

static bool report(const fault *planned, const char *where, uint64_t cases)
{
    printf("%-28s %-24s %6" PRIu64 " cases\n", planned->name, where, cases);
    EXPECT(cases > 0, "the fault never struck");
    return true;
}

static bool sweep_client(const sweep *each, const history *training)
{
    uint64_t cases = 0;
    const scene first = {"first opening",       SIDE_CLIENT, workload_train, NULL, 0,
                         checker_run_on_sandbox};
    if (each->planned.calls != CALL_MEMORY) {
        PASS(run_scene(&first, &each->planned, 1, &cases));
    }
    for (wreck moment = 0; moment < WRECK_COUNT; moment++) {
        const scene place = {"recovery", SIDE_CLIENT, workload_resume,
                             training,   moment,      checker_run_on_sandbox};
        PASS(run_scene(&place, &each->planned, each->client_stride, &cases));
    }
    return report(&each->planned, "open, recovery, reader", cases);
}

static bool sweep_scene(const sweep *each, const scene *place)
{
    const unsigned stride = place->where == SIDE_DAEMON ? each->daemon_stride : each->client_stride;
    uint64_t cases = 0;
    return stride == 0 || (run_scene(place, &each->planned, stride, &cases) &&
                           report(&each->planned, place->name, cases));
}

static bool sweep_daemon(const sweep *each, const char *name, bool (*life)(void))
{
    return sweep_scene(each, &(scene){name, SIDE_DAEMON, life, NULL, 0, checker_run_on_sandbox});
}

static bool run_sweeps(const sweep *all, size_t count)
{
    static history training;
    PASS(history_record(&training, workload_train));
    for (size_t i = 0; i < count; i++) {
        PASS(all[i].daemon_stride == 0 || sweep_daemon(&all[i], "daemon", workload_train));
        PASS(all[i].client_stride == 0 || sweep_client(&all[i], &training));
    }
    return true;
}

static bool sweep_windows(const sweep *each)
{
    PASS(sandbox_reap_daemons(SIGTERM));
    setenv("CKPTD_MEMORY", "1M", 1);
    return sweep_daemon(each, "daemon, in windows", workload_train_in_windows);
}

/* Only a save that takes its time sends heartbeats. */
static bool sweep_slowly(const sweep *each)
{
    PASS(sandbox_reap_daemons(SIGTERM));
    setenv("CKPTD_WRITE_RATE", "64K", 1);
    PASS(sweep_daemon(each, "daemon, at a capped rate", workload_train));
    PASS(sandbox_reap_daemons(SIGTERM));
    unsetenv("CKPTD_WRITE_RATE");
    return true;
}

/* No lock shows that a job on another node is dead, so recovery watches it for a while. */
static bool resume_after_lost_node(void)
{
    static history training;
    PASS(sandbox_reset() && history_record(&training, workload_train));
    PASS(history_wreck(&training, WRECK_BEFORE_COMMIT));
    FILE *lock = fopen(SANDBOX_RUN "/.pending/1/live", "r+"); /* its text ends in the mount */
    EXPECT(lock != NULL && fseek(lock, -2, SEEK_END) == 0 && fputc('x', lock) >= 0 &&
               fclose(lock) == 0,
           "the dead job has no lock");
    return sandbox_run_trainer(workload_resume);
}

/* Its sweeps reach every wrapper of the crash tests, so it also checks that each has fired. */
bool test_failing_calls(void)
{
    static const sweep all[] = {
        {{"EINTR and short transfers", CALL_STORAGE, EFFECT_STUTTER, EINTR, false, 0}, 1, 1},
        {{"EIO once", CALL_STORAGE, EFFECT_FAIL, EIO, false, 0}, 1, 4},
        {{"EIO for good", CALL_STORAGE, EFFECT_FAIL, EIO, true, 0}, 5, 7},
        {{"ENOSPC once", CALL_SPACE, EFFECT_FAIL, ENOSPC, false, 0}, 3, 3},
        {{"ENOSPC for good", CALL_SPACE, EFFECT_FAIL, ENOSPC, true, 0}, 3, 3},
        {{"EDQUOT once", CALL_SPACE, EFFECT_FAIL, EDQUOT, false, 0}, 7, 3},
        {{"EDQUOT for good", CALL_SPACE, EFFECT_FAIL, EDQUOT, true, 0}, 7, 3},
    };
    static const sweep windows = {{"EIO once", CALL_SPACE, EFFECT_FAIL, EIO, false, 0}, 5, 0};
    return run_sweeps(all, COUNT_OF(all)) && resume_after_lost_node() && sweep_slowly(&all[0]) &&
           sweep_windows(&windows) && wrapper_check_all_fired();
}

bool test_failing_memory(void)
{
    static const sweep all[] = {
        {{"no memory once", CALL_MEMORY, EFFECT_FAIL, ENOMEM, false, 0}, 29, 29},
        {{"no memory for good", CALL_MEMORY, EFFECT_FAIL, ENOMEM, true, 0}, 499, 97},
    };
    static const scene saving = {"a deferred save",     SIDE_CLIENT, workload_defer, NULL, 0,
                                 checker_run_on_sandbox};
    uint64_t cases = 0;
    return run_sweeps(all, COUNT_OF(all)) && run_scene(&saving, &all[0].planned, 1, &cases) &&
           report(&all[0].planned, saving.name, cases);
}

bool test_kills(void)
{
    static const sweep all[] = {
        {{"killed", CALL_STORAGE, EFFECT_KILL, 0, false, 0}, 3, 4},
        {{"killed with the trainer", CALL_STORAGE, EFFECT_KILL_BOTH, 0, false, 0}, 3, 0},
    };
    static const sweep windows = {{"killed", CALL_SPACE, EFFECT_KILL, 0, false, 0}, 5, 0};
    return run_sweeps(all, COUNT_OF(all)) && sweep_windows(&windows);
}

/* Names that change hands: in the daemon, and in a recovery that has all of that left to do. */
bool test_names(void)
{
    static const sweep all[] = {
        {{"EIO once", CALL_STORAGE, EFFECT_FAIL, EIO, false, 0}, 7, 5},
        {{"ENOSPC for good", CALL_SPACE, EFFECT_FAIL, ENOSPC, true, 0}, 5, 3},
        {{"no memory once", CALL_MEMORY, EFFECT_FAIL, ENOMEM, false, 0}, 97, 61},
        {{"killed", CALL_SPACE, EFFECT_KILL, 0, false, 0}, 1, 1},
        {{"killed with the trainer", CALL_SPACE, EFFECT_KILL_BOTH, 0, false, 0}, 2, 0},
    };
    static history training;
    PASS(history_record(&training, workload_train_named));
    const scene recovery = {"recovery, with names", SIDE_CLIENT,
                            workload_resume,        &training,
                            WRECK_BEFORE_SYNC,      checker_run_on_sandbox};
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        PASS(sweep_daemon(&all[i], "daemon, with names", workload_train_named));
        PASS(sweep_scene(&all[i], &recovery));
    }
    return true;
}

/* The calls of both daemons are counted together, in whatever order they come. */
bool test_ranks(void)
{
    static const sweep all[] = {
        {{"EIO once", CALL_STORAGE, EFFECT_FAIL, EIO, false, 0}, 5, 0},
        {{"killed", CALL_STORAGE, EFFECT_KILL, 0, false, 0}, 5, 0},
        {{"killed with the trainer", CALL_STORAGE, EFFECT_KILL_BOTH, 0, false, 0}, 11, 0},
    };
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        PASS(sweep_daemon(&all[i], "two ranks' daemons", workload_train_ranks));
    }
    return true;
}

bool test_lone_files(void)
{
    static const sweep all[] = {
        {{"EINTR and short transfers", CALL_STORAGE, EFFECT_STUTTER, EINTR, false, 0}, 1, 1},
        {{"EIO once", CALL_STORAGE, EFFECT_FAIL, EIO, false, 0}, 2, 1},
        {{"EIO for good", CALL_STORAGE, EFFECT_FAIL, EIO, true, 0}, 5, 0},
        {{"ENOSPC once", CALL_SPACE, EFFECT_FAIL, ENOSPC, false, 0}, 2, 0},
        {{"ENOSPC for good", CALL_SPACE, EFFECT_FAIL, ENOSPC, true, 0}, 2, 0},
        {{"no memory once", CALL_MEMORY, EFFECT_FAIL, ENOMEM, false, 0}, 29, 17},
        {{"killed", CALL_STORAGE, EFFECT_KILL, 0, false, 0}, 3, 0},
        {{"killed with the trainer", CALL_SPACE, EFFECT_KILL_BOTH, 0, false, 0}, 1, 0},
    };
    static const sweep windows[] = {
        {{"EIO once", CALL_SPACE, EFFECT_FAIL, EIO, false, 0}, 5, 0},
        {{"killed", CALL_SPACE, EFFECT_KILL, 0, false, 0}, 5, 0},
    };
    scene place = {"daemon, lone files", SIDE_DAEMON, workload_write_files, NULL, 0,
                   lone_checker_run};
    const scene client = {"client, lone files", SIDE_CLIENT, workload_write_files, NULL, 0,
                          lone_checker_run};
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        PASS(sweep_scene(&all[i], &place) && sweep_scene(&all[i], &client));
    }
    PASS(sandbox_reap_daemons(SIGTERM));
    setenv("CKPTD_MEMORY", "1M", 1);
    place.name = "daemon, in windows";
    place.life = workload_write_files_in_windows;
    return sweep_scene(&windows[0], &place) && sweep_scene(&windows[1], &place);
}

/* The client's calls include those with which the trainer writes its own files. */
bool test_captures(void)
{
    static const sweep all[] = {
        {{"EINTR and short transfers", CALL_STORAGE, EFFECT_STUTTER, EINTR, false, 0}, 1, 1},
        {{"EIO once", CALL_STORAGE, EFFECT_FAIL, EIO, false, 0}, 7, 5},
        {{"EIO for good", CALL_STORAGE, EFFECT_FAIL, EIO, true, 0}, 23, 0},
        {{"ENOSPC once", CALL_SPACE, EFFECT_FAIL, ENOSPC, false, 0}, 7, 5},
        {{"ENOSPC for good", CALL_SPACE, EFFECT_FAIL, ENOSPC, true, 0}, 7, 0},
        {{"no memory once", CALL_MEMORY, EFFECT_FAIL, ENOMEM, false, 0}, 97, 61},
        {{"killed", CALL_STORAGE, EFFECT_KILL, 0, false, 0}, 7, 0},
        {{"killed with the trainer", CALL_SPACE, EFFECT_KILL_BOTH, 0, false, 0}, 3, 0},
    };
    static const sweep ranks[] = {
        {{"EIO once", CALL_STORAGE, EFFECT_FAIL, EIO, false, 0}, 23, 0},
        {{"killed", CALL_STORAGE, EFFECT_KILL, 0, false, 0}, 23, 0},
        {{"killed with the trainer", CALL_SPACE, EFFECT_KILL_BOTH, 0, false, 0}, 11, 0},
    };
    static const scene client = {"client, captures",    SIDE_CLIENT, workload_capture, NULL, 0,
                                 checker_run_on_sandbox};
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        PASS(sweep_daemon(&all[i], "daemon, captures", workload_capture) &&
             sweep_scene(&all[i], &client));
    }
    for (size_t i = 0; i < COUNT_OF(ranks); i++) {
        PASS(sweep_daemon(&ranks[i], "two ranks' captures", workload_capture_ranks));
    }
    return true;
}
