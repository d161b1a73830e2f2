/* Kills a working trainer, its daemon or both at random moments. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/util/clock.h"
#include "common/util/size.h"
#include "tests/crash/checker.h"
#include "tests/crash/job.h"
#include "tests/crash/sandbox.h"
#include "tests/crash/tests.h"

enum { ROUNDS_PER_RUN = 20, STEPS_PER_LIFE = 80, MAX_SAVES = 12, MAX_DELAY_US = 4000 };

typedef enum target { TARGET_TRAINER, TARGET_DAEMON, TARGET_BOTH, TARGET_COUNT } target;

static uint64_t seed;
static target victim;

static bool take_step(ckptd *handle, int64_t step)
{
    static const unsigned kinds[] = {0,        JOB_NAMED,       JOB_NAMED | JOB_TWICE,
                                     JOB_BEST, JOB_MEMORY_ONLY, JOB_MEMORY_ONLY};
    const unsigned flags = state_is_large(step) ? 0 : kinds[random_next(&seed) % COUNT_OF(kinds)];
    const unsigned deferred = random_next(&seed) % 2 == 0 ? JOB_DEFERRED : 0;
    ckptd_error error;
    ckptd_ticket ticket = 0;
    shared->saves++;
    shared->saves_in_memory += flags == JOB_MEMORY_ONLY;
    EXPECT(job_save(handle, step, flags | deferred, &ticket, &error) == CKPTD_OK &&
               ckptd_fence(handle, &error) == CKPTD_OK,
           "%s", error.message);
    /* Either the daemon lives and has it, or the trainer lives and holds it for the next. */
    if (victim != TARGET_BOTH) {
        shared->promised.steps[step].staged = control_now();
    }
    if (flags != JOB_MEMORY_ONLY && random_next(&seed) % 2 == 0) {
        EXPECT(job_wait(handle, step, ticket, &error) == CKPTD_OK, "%s", error.message);
    }
    return true;
}

static bool train(void)
{
    ckptd_error error;
    ckptd *handle = NULL;
    int64_t step = 0;
    EXPECT(job_open(SANDBOX_RUN, JOB_TIMEOUT_MS, &handle, &error) == CKPTD_OK &&
               job_restore(handle, &step, &error) == CKPTD_OK,
           "%s", error.message);
    const bool with_windows = random_next(&seed) % 2 == 0;
    ckptd_stats stats = CKPTD_STATS_INIT;
    for (const int64_t end = step + STEPS_PER_LIFE; ++step < end && !shared->stop_asked;) {
        const uint64_t windowed = stats.saves_windowed;
        PASS((state_is_large(step) && !with_windows) || take_step(handle, step));
        ckptd_get_stats(handle, &stats);
        shared->saves_windowed += stats.saves_windowed - windowed;
    }
    while (!shared->stop_asked) {
        clock_sleep_ms(1);
    }
    ckptd_get_stats(handle, &stats);
    EXPECT(ckptd_close(handle, &error) == CKPTD_OK, "%s", error.message);
    EXPECT(stats.saves_failed == 0, "a save failed");
    return true;
}

/* The moment follows the trainer's progress, so that a busy machine tests as much as an idle one.
 */
static void await_moment(uint64_t saves)
{
    const uint64_t deadline_ms = clock_ms() + JOB_TIMEOUT_MS;
    while (shared->saves < saves && shared->complaint[0] == '\0' && clock_ms() < deadline_ms) {
        clock_sleep_ms(1);
    }
    const struct timespec delay = clock_timespec(random_next(&seed) % MAX_DELAY_US * 1000);
    nanosleep(&delay, NULL);
}

static bool run_round(void)
{
    const uint64_t saves = shared->saves + random_next(&seed) % MAX_SAVES;
    PASS(sandbox_start_trainer(train));
    await_moment(saves);
    if (victim != TARGET_DAEMON) {
        kill(shared->trainer, SIGKILL);
    }
    const bool died_well = victim == TARGET_TRAINER || sandbox_reap_daemons(SIGKILL);
    shared->stop_asked = true;
    return sandbox_await_trainer() && died_well && checker_run_beside_daemon(SANDBOX_RUN);
}

bool test_soak(void)
{
    setenv("CKPTD_MEMORY", "1M", 1); /* so that the large states go in windows */
    shared->real_time = true;
    seed = asked.seed;
    uint64_t kills[TARGET_COUNT] = {0};
    const uint64_t began_ms = clock_ms();
    for (uint64_t round = 0; round < asked.rounds; round++) {
        /* The checker also starts the daemon that the next round may kill. */
        PASS(round % ROUNDS_PER_RUN != 0 || (sandbox_reset() && checker_run(SANDBOX_RUN)));
        victim = (target)(random_next(&seed) % TARGET_COUNT);
        kills[victim]++;
        if (!run_round()) {
            printf("in round %" PRIu64 " of seed %" PRIu64 ", killing %d\n", round, asked.seed,
                   victim);
            return false;
        }
    }
    printf("soak, seed %" PRIu64 ": killed the trainer %" PRIu64 " times, the daemon %" PRIu64
           " and both %" PRIu64 ", over %" PRIu64 " saves (%" PRIu64 " memory_only, %" PRIu64
           " finished in windows), in %" PRIu64 " s\n",
           asked.seed, kills[TARGET_TRAINER], kills[TARGET_DAEMON], kills[TARGET_BOTH],
           shared->saves, shared->saves_in_memory, shared->saves_windowed,
           (clock_ms() - began_ms) / 1000);
    return true;
}
