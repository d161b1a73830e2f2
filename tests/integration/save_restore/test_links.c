/* Unchanged data is linked rather than written, and never at the cost of a wrong byte. */
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/size.h"
#include "tests/support/c/failpoints.h"
#include "tests/support/c/job.h"
#include "tests/support/c/tamper.h"

enum { LAYERS = 4, BASE_ELEMENTS = 60000, ADAPTER_ELEMENTS = 2000 };

/* Frozen and trained tensors alternate in `model`, as LoRA's do. `trained` borrows the latter. */
static test_state model;
static ckptd_tensor adapters[LAYERS];
static const test_state trained = {.items = adapters, .count = LAYERS};
static ckptd *handle;

static void begin(void)
{
    failpoints_begin();
    for (int i = 0; i < LAYERS; i++) {
        char name[32];
        snprintf(name, sizeof name, "%d/base", i);
        state_add(&model, name, CKPTD_FLOAT32, BASE_ELEMENTS);
        snprintf(name, sizeof name, "%d/lora", i);
        adapters[i] = *state_add(&model, name, CKPTD_FLOAT32, ADAPTER_ELEMENTS);
    }
    state_fill(&model, 0);
}

static void end(void)
{
    ckptd_close(handle, NULL);
    state_free(&model);
    failpoints_end();
}

TestSuite(links, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static void reopen(const ckptd_options *options)
{
    MUST(ckptd_close(handle, &fixture_error));
    handle = job_open("run", options);
}

/* Checks the newest checkpoint against the model, from the disk, and gives its new bytes. */
static uint64_t check_latest(void)
{
    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open("run", NULL, &reader, &fixture_error));
    MUST(ckptd_reader_verify(reader, &fixture_error));
    for (size_t i = 0; i < model.count; i++) {
        ckptd_tensor copy = model.items[i];
        copy.data = malloc(copy.size_bytes);
        MUST(ckptd_reader_read(reader, &copy, 1, &fixture_error));
        cr_assert_eq(memcmp(copy.data, model.items[i].data, copy.size_bytes), 0, "%s", copy.name);
        free(copy.data);
    }
    const uint64_t new_bytes = ckptd_reader_info(reader)->new_bytes;
    ckptd_reader_close(reader);
    return new_bytes;
}

/* Trains and saves, and tells whether little more than the trained state was written. */
static bool saves_little(int64_t step)
{
    handle = handle != NULL ? handle : job_open("run", NULL);
    state_fill(&trained, step);
    MUST(ckptd_save(handle, step, model.items, model.count, NULL, NULL, &fixture_error));
    job_wait(handle);
    return check_latest() <= state_bytes(&trained) + state_bytes(&model) / 50;
}

/* The second save gives the base a pack of its own, and the third copies that. */
static void save_four(void)
{
    cr_assert_not(saves_little(0));
    saves_little(1);
    saves_little(2);
    cr_assert(saves_little(3));
}

static struct stat stat_of(const char *path)
{
    struct stat status;
    cr_assert_eq(stat(path, &status), 0, "%s", path);
    return status;
}

/* Steps 1 and 3 have the first, and step 2 the second. */
#define SHARED_PACK "run/000004-step-3/rank-00000-00000.pack"
#define OTHER_COPY "run/000003-step-2/rank-00000-00000.pack"

/* As a failing disk would, it leaves the file's times alone. */
static void rot(const char *path)
{
    const struct stat before = stat_of(path);
    tamper_flip(path, 1000);
    cr_assert_eq(utimensat(AT_FDCWD, path, (struct timespec[]){before.st_atim, before.st_mtim}, 0),
                 0);
}

Test(links, from_the_fourth_save_only_the_trained_state_is_new)
{
    save_four();
    cr_assert(saves_little(4));
    cr_assert(saves_little(5) && saves_little(6));
    cr_assert_eq(stat_of(SHARED_PACK).st_nlink, 3);
    cr_assert_eq(stat_of(OTHER_COPY).st_nlink, 3);
    char words[64];
    snprintf(words, sizeof words, "\"new_bytes\":%llu", (unsigned long long)check_latest());
    cr_assert(fixture_status_has(words));
    tamper_remove("run/000003-step-2");
    tamper_remove("run/000005-step-4");
    check_latest();
    cr_assert_str_empty(fixture_warnings, "%s", fixture_warnings);
}

Test(links, a_restarted_job_links_at_once_and_pruning_loses_nothing)
{
    ckptd_options options = job_options();
    options.keep_last = 1;
    reopen(&options);
    save_four();
    reopen(&options);
    cr_assert(saves_little(4) && saves_little(5));
    job_expect_steps("run", "5");
}

Test(links, a_change_that_no_sample_sees_is_saved)
{
    save_four();
    ((unsigned char *)model.items[2].data)[1000] ^= 1;
    cr_assert_not(saves_little(4));
    saves_little(5);
    saves_little(6);
    saves_little(7);
    cr_assert(saves_little(8));
}

Test(links, a_chunk_that_keeps_changing_unseen_keeps_apart_from_the_start)
{
    for (int64_t step = 1; step <= 5; step++) {
        ((unsigned char *)model.items[2].data)[1000]++;
        saves_little(step);
        cr_assert(step < 4 ||
                  check_latest() <= model.items[2].size_bytes + 2 * state_bytes(&trained));
    }
}

Test(links, another_order_dtype_or_set_of_tensors_is_saved_right)
{
    save_four();
    const ckptd_tensor moved = model.items[2];
    model.items[2] = model.items[4];
    model.items[4] = moved;
    cr_assert_not(saves_little(4));
    model.items[2].dtype = CKPTD_INT32;
    cr_assert_not(saves_little(5));
    model.count -= 2;
    cr_assert_not(saves_little(6));
    model.count += 2;
}

Test(links, a_damaged_pack_is_found_in_the_next_epoch_and_written_afresh)
{
    save_four();
    rot(SHARED_PACK);
    reopen(NULL);
    cr_assert_not(saves_little(4));
    MUST_HOLD(fixture_warnings, SHARED_PACK " is damaged");
    MUST_HOLD(fixture_warnings, "Step 4 gets a fresh copy");
    saves_little(5);
    cr_assert(saves_little(6));
    cr_assert_eq(stat_of(SHARED_PACK).st_nlink, 2);
}

Test(links, a_pack_is_read_back_again_when_its_check_is_old)
{
    setenv("CKPTD_LINK_CHECK", "20ms", 1);
    save_four();
    rot(SHARED_PACK);
    clock_sleep_ms(30);
    cr_assert_not(saves_little(4));
    MUST_HOLD(fixture_warnings, "is damaged");
    cr_assert(saves_little(5));
    cr_assert_eq(stat_of(SHARED_PACK).st_nlink, 2);
}

/* The read fails outright, since no older checkpoint is left, or none may be taken. */
Test(links, a_pack_that_a_failed_read_has_found_damaged_is_not_linked_again)
{
    save_four();
    tamper_remove("run/000001-step-0");
    rot(SHARED_PACK);
    rot(OTHER_COPY);
    cr_assert_eq(ckptd_restore(handle, model.items, model.count, NULL, NULL, &fixture_error),
                 CKPTD_ERR_DAMAGED);
    state_fill(&model, 0);
    cr_assert_not(saves_little(4));
    saves_little(5);
    cr_assert(saves_little(6));

    rot("run/000007-step-6/rank-00000-00000.pack");
    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open("run", NULL, &reader, &fixture_error));
    cr_assert_eq(ckptd_reader_verify(reader, &fixture_error), CKPTD_ERR_DAMAGED);
    ckptd_reader_close(reader);
    cr_assert_not(saves_little(7));
}

Test(links, a_pack_that_was_touched_is_read_back)
{
    save_four();
    rot(SHARED_PACK);
    const struct timespec later = {stat_of(SHARED_PACK).st_mtim.tv_sec + 1, 0};
    cr_assert_eq(utimensat(AT_FDCWD, SHARED_PACK, (struct timespec[]){later, later}, 0), 0);
    cr_assert_not(saves_little(4));
}

Test(links, a_pack_that_was_cut_or_removed_is_not_trusted_for_its_last_check)
{
    save_four();
    cr_assert_eq(truncate(SHARED_PACK, 100), 0);
    cr_assert_not(saves_little(4));
    MUST_HOLD(fixture_warnings, "is damaged");
    cr_assert(saves_little(5));
    cr_assert_eq(unlink("run/000006-step-5/rank-00000-00000.pack"), 0);
    cr_assert_not(saves_little(6));
}

Test(links, with_the_previous_checkpoint_deleted_an_older_one_serves)
{
    save_four();
    tamper_remove("run/000004-step-3");
    cr_assert(saves_little(4));
}

Test(links, nan_flags_follow_the_chunks_that_hold_nan)
{
    float *first = state_add(&model, "two chunks", CKPTD_FLOAT32, MIB + BASE_ELEMENTS)->data;
    state_fill(&model, 0);
    first[0] = ((float *)model.items[2].data)[7] = NAN;
    for (int64_t step = 1; step <= 4; step++) {
        first[0] = step < 4 ? NAN : 0;
        first[1] = (float)step;
        saves_little(step);
        ckptd_reader *reader = NULL;
        MUST(ckptd_reader_open("run", NULL, &reader, &fixture_error));
        cr_assert_eq(ckptd_reader_find(reader, "two chunks")->has_nan != 0, step < 4);
        cr_assert(ckptd_reader_find(reader, "1/base")->has_nan);
        ckptd_reader_close(reader);
    }
    cr_assert_eq(stat_of("run/000004-step-4/rank-00000-00000.pack").st_nlink, 2);
}

Test(links, another_codec_or_umask_has_everything_written)
{
    save_four();
    ckptd_options options = job_options();
    options.codec = CKPTD_CODEC_NONE;
    reopen(&options);
    saves_little(4);
    cr_assert_geq(check_latest(), state_bytes(&model));
    saves_little(5);
    saves_little(6);
    cr_assert(saves_little(7));
    umask(umask(0) ^ 0040);
    reopen(&options);
    cr_assert_not(saves_little(8));
}

Test(links, where_links_are_refused_the_pack_is_written)
{
    save_four();
    failpoint_set(FAILPOINT_TOO_MANY_LINKS, 0);
    cr_assert_not(saves_little(4));
    failpoint_clear(FAILPOINT_TOO_MANY_LINKS);
    cr_assert(saves_little(5));
    failpoint_set(FAILPOINT_NO_LINKS, 0);
    cr_assert(!saves_little(6) && !saves_little(7));
    cr_assert_str_empty(fixture_warnings, "%s", fixture_warnings);
}

Test(links, they_can_be_turned_off)
{
    setenv("CKPTD_LINKS", "off", 1);
    cr_assert(!saves_little(0) && !saves_little(1) && !saves_little(2) && !saves_little(3));
    cr_assert_eq(stat_of(SHARED_PACK).st_nlink, 1);
}

Test(links, a_save_in_windows_is_written_whole)
{
    setenv("CKPTD_MEMORY", "1M", 1);
    state_add(&model, "more than a ring", CKPTD_FLOAT32, 3 * MIB);
    state_fill(&model, 0);
    cr_assert(!saves_little(1) && !saves_little(2) && !saves_little(3));
    cr_assert_eq(job_stats(handle).saves_windowed, 3);
}

/* Each rank has a base of its own. */
static void save_on_two_ranks(ckptd_options options, const char *oldest_at_the_end)
{
    options.world_size = 2;
    handle = job_open("run", &options);
    options.rank = 1;
    options.epoch = ckptd_epoch(handle);
    ckptd *ranks[] = {handle, job_open("run", &options)};
    for (int64_t step = 1; step <= 8; step++) {
        state_fill(&trained, step);
        for (uint32_t rank = 0; rank < 2; rank++) {
            MUST(ckptd_save(ranks[rank], step, model.items, model.count, NULL, NULL,
                            &fixture_error));
        }
        job_wait(ranks[0]);
        job_wait(ranks[1]);
        cr_assert(step < 5 ||
                  check_latest() <= 2 * (state_bytes(&trained) + state_bytes(&model) / 50));
    }
    for (int rank = 0; rank < 2; rank++) {
        char older[64];
        char newest[64];
        snprintf(older, sizeof older, "run/%s/rank-0000%d-00000.pack", oldest_at_the_end, rank);
        snprintf(newest, sizeof newest, "run/000008-step-8/rank-0000%d-00000.pack", rank);
        cr_assert_neq(stat_of(older).st_ino, stat_of(newest).st_ino);
    }
    job_close(ranks[1]);
}

Test(links, every_rank_takes_turns_at_two_copies)
{
    ckptd_options options = job_options();
    options.keep_last = 2;
    save_on_two_ranks(options, "000007-step-7");
}

Test(links, every_rank_avoids_the_copy_of_a_milestone)
{
    ckptd_options options = job_options();
    options.keep_last = 1;
    options.keep_every = 3;
    save_on_two_ranks(options, "000006-step-6");
}

Test(links, the_rank_that_writes_the_replicas_links_them)
{
    ckptd_options options = job_options();
    options.world_size = 2;
    handle = job_open("run", &options);
    options.rank = 1;
    options.epoch = ckptd_epoch(handle);
    ckptd *ranks[] = {handle, job_open("run", &options)};
    for (int64_t step = 1; step <= 4; step++) {
        state_fill(&trained, step);
        for (uint32_t rank = 0; rank < 2; rank++) {
            ckptd_tensor own[2 * LAYERS];
            for (size_t i = 0; i < COUNT_OF(own); i++) {
                own[i] = model.items[i];
                own[i].replica = rank;
                own[i].replicas = 2;
            }
            MUST(ckptd_save(ranks[rank], step, own, COUNT_OF(own), NULL, NULL, &fixture_error));
        }
        job_wait(ranks[0]);
        job_wait(ranks[1]);
    }
    cr_assert_leq(check_latest(), state_bytes(&trained) + state_bytes(&model) / 50);
    job_close(ranks[1]);
}
