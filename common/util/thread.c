#include "common/util/thread.h"

#include <sched.h>
#include <signal.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/size.h"

ckptd_code thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                        ckptd_error *error)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int number = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (number != 0) {
        return error_errno(error, number, "starting the thread %s", name);
    }
    pthread_setname_np(*thread, name);
    return CKPTD_OK;
}

unsigned thread_cpu_count(void)
{
    cpu_set_t allowed;
    const long count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                           ? CPU_COUNT(&allowed)
                           : sysconf(_SC_NPROCESSORS_ONLN);
    return count < 1 ? 1 : (unsigned)count;
}

typedef struct team_member {
    pthread_t thread;
    void (*work)(void *argument, unsigned member);
    void *argument;
    unsigned number;
} team_member;

static void *run_member(void *argument)
{
    const team_member *member = argument;
    member->work(member->argument, member->number);
    return NULL;
}

void thread_team(unsigned size, void (*work)(void *argument, unsigned member), void *argument)
{
    team_member members[THREAD_MAX_TEAM];
    unsigned started = 1;
    for (; started < size && started < THREAD_MAX_TEAM; started++) {
        team_member *member = &members[started];
        *member = (team_member){.work = work, .argument = argument, .number = started};
        ckptd_error ignored;
        if (thread_start(&member->thread, "ckptd-team", run_member, member, &ignored) != CKPTD_OK) {
            break;
        }
    }
    work(argument, 0);
    for (unsigned i = 1; i < started; i++) {
        pthread_join(members[i].thread, NULL);
    }
}

void thread_cond_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void thread_cond_wait_ms(pthread_cond_t *condition, pthread_mutex_t *mutex, uint64_t timeout_ms)
{
    const struct timespec deadline = clock_timespec(clock_ns() + timeout_ms * NS_PER_MS);
    /* NOLINTNEXTLINE(bugprone-spuriously-wake-up-functions,cert-con36-c,cert-con54-cpp) */
    pthread_cond_timedwait(condition, mutex, &deadline); /* callers loop */
}

/* Small machines give all their cores; large ones keep most for the trainers. */
unsigned thread_encoder_count(unsigned cpus)
{
    return (unsigned)size_min(size_max(size_min(cpus, 4), cpus / 4), THREAD_MAX_USUAL_ENCODERS);
}
