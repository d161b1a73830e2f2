#include "client/cli/doctor/speed.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "client/cli/ui/alloc.h"
#include "client/cli/ui/output.h"
#include "common/codec/chunk.h"
#include "common/fs/file.h"
#include "common/util/clock.h"
#include "common/util/machine.h"
#include "common/util/pages.h"
#include "common/util/text.h"
#include "common/util/thread.h"

#define FIRST_ROUND_BYTES (16 * MIB)
#define MAX_ROUND_BYTES (1024 * MIB)
#define SLOW_DISK_BYTES_PER_S (100 * MIB)
#define ENOUGH_WRITING_NS (250 * NS_PER_MS)
#define ENCODING_NS (100 * NS_PER_MS)

/* Smaller checkpoints are worth this much time. */
#define AUTO_TIME_ALLOWANCE 1.25

/* Like trained float32 weights: bell-shaped around 0, with noise for mantissas. */
static void fill_with_weights(float *values, size_t count)
{
    uint64_t state = 1;
    for (size_t i = 0; i < count; i++) {
        double sum = 0;
        for (int term = 0; term < 4; term++) {
            state = state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
            sum += (double)(state >> 11) * 0x1p-53 - 0.5;
        }
        values[i] = (float)(0.03 * sum);
    }
}

static uint64_t per_second(uint64_t size_bytes, uint64_t spent_ns)
{
    return (uint64_t)((double)size_bytes * 1e9 / (double)size_max(spent_ns, 1));
}

typedef struct writing {
    file pack;
    const void *chunk;
    uint64_t size_bytes;
    _Atomic uint64_t next_offset;
    atomic_bool has_failed;
    ckptd_error *failure;
} writing;

static void write_chunks(void *argument, unsigned thread_index)
{
    (void)thread_index;
    writing *job = argument;
    ckptd_error error;
    for (uint64_t at = 0;
         !job->has_failed &&
         (at = atomic_fetch_add(&job->next_offset, CHUNK_BYTES)) < job->size_bytes;) {
        if (file_write(&job->pack, job->chunk, CHUNK_BYTES, at, &error) != CKPTD_OK &&
            !atomic_exchange(&job->has_failed, true)) {
            *job->failure = error;
        }
    }
}

static ckptd_code write_pack(const folder *temp, const void *chunk, uint64_t size_bytes,
                             uint64_t *spent_ns, ckptd_error *error)
{
    writing job = {.chunk = chunk, .size_bytes = size_bytes, .failure = error};
    const uint64_t began_ns = clock_ns();
    TRY(file_create(temp, "pack", true, &job.pack, error));
    file_reserve(&job.pack, size_bytes);
    thread_team(THREAD_MIN_WRITERS, write_chunks, &job);
    const ckptd_code code = job.has_failed ? error_code(error) : file_finish(&job.pack, error);
    *spent_ns = clock_ns() - began_ns;
    file_close(&job.pack);
    TRY(code);
    return folder_remove(temp, "pack", error);
}

/* Each round is four times the last: a slow disk is not kept long, and a fast one is measured past
 * the first burst, which can be twice as fast as a checkpoint. */
static bool measure_disk(check_context *self, const folder *temp, const void *chunk,
                         uint64_t max_bytes)
{
    uint64_t size_bytes = FIRST_ROUND_BYTES / 4;
    uint64_t spent_ns = 0;
    while (size_bytes + CHUNK_BYTES <= max_bytes && spent_ns < ENOUGH_WRITING_NS) {
        size_bytes = size_min(4 * size_bytes, max_bytes - max_bytes % CHUNK_BYTES);
        check_runner_step(self, "write-speed", "measuring the disk");
        ckptd_error error;
        if (write_pack(temp, chunk, size_bytes, &spent_ns, &error) != CKPTD_OK) {
            check_runner_report(self, GRADE_FAULT,
                                "check this user's quota, `ulimit -f` and the kernel's log", "%s",
                                error.message);
            return false;
        }
    }
    const uint64_t rate = self->facts->write_bytes_per_s = per_second(size_bytes, spent_ns);
    const bool is_slow = rate < SLOW_DISK_BYTES_PER_S;
    check_runner_report(self, is_slow ? GRADE_WARNING : GRADE_OK,
                        is_slow ? "save to a faster disk, or less often than a save takes" : NULL,
                        "%s/s, over %s with its sync%s", text_size(rate).text,
                        text_size(size_bytes).text,
                        self->facts->open_runs > 0 ? ", beside a live job" : "");
    return true;
}

typedef struct encoding {
    const void *chunk;
    ckptd_codec codec;
    uint64_t began_ns;
    _Atomic uint64_t raw_bytes;
    _Atomic uint64_t stored_bytes;
    _Atomic uint64_t busy_ns;
} encoding;

/* By the wall clock, whatever else ran for a moment would make the encoder look slow. */
static uint64_t thread_cpu_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (uint64_t)now.tv_sec * 1000 * NS_PER_MS + (uint64_t)now.tv_nsec;
}

static void encode_chunks(void *argument, unsigned thread_index)
{
    (void)thread_index;
    encoding *job = argument;
    chunk_encoder *encoder = alloc_check(chunk_encoder_create());
    void *stored = alloc_check(pages_allocate(CHUNK_BYTES + CHUNK_OVERHEAD_BYTES));
    /* The first chunk pays for the page faults. */
    chunk_encode(encoder, job->codec, CKPTD_FLOAT32, job->chunk, CHUNK_BYTES, stored);
    const uint64_t began_ns = thread_cpu_ns();
    do {
        job->stored_bytes +=
            chunk_encode(encoder, job->codec, CKPTD_FLOAT32, job->chunk, CHUNK_BYTES, stored)
                .stored_size;
        job->raw_bytes += CHUNK_BYTES;
    } while (clock_ns() - job->began_ns < ENCODING_NS);
    job->busy_ns += thread_cpu_ns() - began_ns;
    munmap(stored, CHUNK_BYTES + CHUNK_OVERHEAD_BYTES);
    chunk_encoder_free(encoder);
}

static uint64_t measure_codec(const void *chunk, ckptd_codec codec, unsigned threads, double *ratio)
{
    encoding job = {.chunk = chunk, .codec = codec, .began_ns = clock_ns()};
    thread_team(threads, encode_chunks, &job);
    *ratio = (double)job.stored_bytes / (double)job.raw_bytes;
    return per_second(job.raw_bytes, job.busy_ns / threads);
}

/* Encoding and writing overlap, so a save goes at the pace of the slower. LZ4 finds nothing in
 * trained floats, and so is never the choice for them. */
static void choose_codec(const check_context *self, const void *chunk)
{
    check_facts *facts = self->facts;
    const unsigned threads = (unsigned)size_min(
        facts->workers != 0 ? facts->workers : thread_encoder_count(thread_cpu_count()),
        THREAD_MAX_ENCODERS);
    double plain_ratio = 0;
    facts->copy_bytes_per_s = measure_codec(chunk, CKPTD_CODEC_NONE, threads, &plain_ratio);
    facts->encode_bytes_per_s =
        measure_codec(chunk, CKPTD_CODEC_AUTO, threads, &facts->stored_ratio);
    const double disk = (double)facts->write_bytes_per_s;
    const double with_auto = fmin((double)facts->encode_bytes_per_s, disk / facts->stored_ratio);
    const double with_none = fmin((double)facts->copy_bytes_per_s, disk);
    const bool is_auto = with_auto * AUTO_TIME_ALLOWANCE >= with_none;
    snprintf(facts->codec, sizeof facts->codec, is_auto ? "auto" : "none");
    check_runner_report(
        self, is_auto ? GRADE_OK : GRADE_NOTE,
        is_auto ? NULL : "pass codec=\"none\" if saves queue up and there is space to spare",
        "`%s` suits it: %u thread%s shrink float32 weights to %.0f%% at %s/s, so expect "
        "%s/s with `auto`, the default, and %s/s with `none`",
        facts->codec, threads, output_plural(threads), 100 * facts->stored_ratio,
        text_size(facts->encode_bytes_per_s).text, text_size((uint64_t)with_auto).text,
        text_size((uint64_t)with_none).text);
}

void speed_check(check_context *self, const folder *temp)
{
    /* A live job's next two saves come first, and most of what is left stays free. The file may
     * also lie in memory, on a tmpfs or in the page cache. */
    const check_facts *facts = self->facts;
    const uint64_t spare_bytes =
        facts->free_bytes - size_min(facts->free_bytes, 2 * facts->stored_bytes);
    const uint64_t memory_bytes = machine_available_bytes();
    const uint64_t max_bytes = size_min(size_min(spare_bytes, memory_bytes) / 8, MAX_ROUND_BYTES);
    check_runner_step(self, "write-speed", "measuring the disk");
    if (max_bytes < FIRST_ROUND_BYTES) {
        check_runner_report(self, GRADE_NOTE, NULL,
                            "not measured, since there is too little %s to spare",
                            spare_bytes < memory_bytes ? "space" : "memory");
        return;
    }
    float *chunk = alloc_check(pages_allocate(CHUNK_BYTES));
    fill_with_weights(chunk, CHUNK_BYTES / sizeof *chunk);
    if (measure_disk(self, temp, chunk, max_bytes)) {
        check_runner_step(self, "codec", "measuring the encoder");
        choose_codec(self, chunk);
    }
    munmap(chunk, CHUNK_BYTES);
}
