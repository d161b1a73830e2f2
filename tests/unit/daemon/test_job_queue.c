/* A job's life, as the queue moves it on. No job is carried out: the tests set the results. */
#include <signal.h>
#include <sys/mman.h>

#include "daemon/session/job_queue.h"
#include "tests/unit/daemon/support.h"

static job_queue queue;

static void begin(void)
{
    cr_redirect_stderr();
    job_queue_init(&queue);
}

TestSuite(job_queue, .init = begin, .timeout = TEST_LIMIT_S);

static job *add(request_message asked)
{
    job *added = example_job(asked);
    cr_assert_null(job_queue_add(&queue, added));
    return added;
}

static request_message in_memory(uint64_t sequence)
{
    request_message asked = example_save(sequence);
    asked.save.memory_only = true;
    return asked;
}

/* Ends the job that has started, and returns its last state. */
static job_state finish(ckptd_code outcome)
{
    TAILQ_FIRST(&queue.jobs)->result.failure.code = outcome;
    job *ended = job_queue_finish(&queue);
    const job_state state = ended->state;
    job_free(ended);
    return state;
}

static job_state run_next(ckptd_code outcome)
{
    job_queue_start(&queue);
    return finish(outcome);
}

Test(job_queue, jobs_run_as_they_came)
{
    const job *first = add(example_save(1));
    const job *second = add(example_save(2));
    cr_assert_eq(job_queue_find(&queue, 2), second);
    cr_assert_eq(job_queue_start(&queue), first);
    cr_assert_eq(first->state, JOB_RUNNING);
    cr_assert_eq(second->state, JOB_QUEUED);
    cr_assert_eq(finish(CKPTD_ERR_NO_SPACE), JOB_FAILED);
    cr_assert_eq(run_next(CKPTD_OK), JOB_DONE);
    cr_assert_eq(queue.count, 0);
}

Test(job_queue, a_save_in_memory_waits_until_it_is_superseded_or_flushed)
{
    job *older = add(in_memory(1));
    cr_assert_eq(older->state, JOB_HELD);
    cr_assert_eq(queue.count, 0);

    job *newer = example_job(in_memory(2));
    cr_assert_eq(job_queue_add(&queue, newer), older);
    cr_assert_eq(older->state, JOB_SUPERSEDED);
    job_free(older);

    cr_assert_null(job_queue_supersede(&queue, 1));
    cr_assert_eq(job_queue_flush(&queue), newer);
    cr_assert_eq(run_next(CKPTD_OK), JOB_DONE);
    cr_assert_null(job_queue_flush(&queue));
}

Test(job_queue, a_flush_awaits_the_outcome_of_a_later_save)
{
    const job *held = add(in_memory(1));
    add(example_save(2));
    cr_assert_null(job_queue_flush(&queue));
    cr_assert_eq(held->state, JOB_FLUSH_PENDING);
    cr_assert_eq(run_next(CKPTD_ERR_NO_SPACE), JOB_FAILED);
    cr_assert_eq(job_queue_flush(&queue), held);
    cr_assert_eq(run_next(CKPTD_OK), JOB_DONE);
}

Test(job_queue, a_removal_is_cancelled_only_by_a_save_that_it_needs)
{
    add(example_save(1));
    add(example_removal(2, 1));
    add(example_removal(3, 2));
    cr_assert_eq(run_next(CKPTD_ERR_NO_SPACE), JOB_FAILED);
    cr_assert_eq(run_next(CKPTD_ERR_INTERRUPTED), JOB_CANCELLED);
    cr_assert_eq(run_next(CKPTD_OK), JOB_DONE);
}

Test(job_queue, a_save_that_comes_again_is_marked_and_never_held)
{
    cr_assert_not(add(example_save(1))->request.repeated);
    run_next(CKPTD_OK);
    const job *again = add(in_memory(1));
    cr_assert(again->request.repeated);
    cr_assert_eq(again->state, JOB_QUEUED);
    run_next(CKPTD_OK);
}

Test(job_queue, an_await_starts_with_its_part_stored)
{
    add((request_message){REQUEST_AWAIT, .await.meta = example_save(1).save.meta});
    cr_assert_eq(job_queue_start(&queue)->state, JOB_PART_STORED);
    cr_assert_eq(finish(CKPTD_OK), JOB_DONE);
}

Test(job_queue, a_job_cannot_finish_before_it_starts, .signal = SIGABRT)
{
    add(example_save(1));
    job_queue_finish(&queue);
}

Test(job_queue, a_slot_that_could_shrink_makes_no_job_and_is_closed)
{
    const request_message asked = example_save(1);
    const int fd = memfd_create("unsealed", 0);
    arena memory = {0};
    job *created = NULL;
    int fds[] = {fd, -1, -1};
    cr_assert_eq(job_create(&asked, &memory, fds, &created, &test_error), CKPTD_ERR_PROTOCOL);
    cr_assert_not(fd_is_open(fd));
}
