/* What the codec's own Huffman reader gains over libzstd, in whole restores of a checkpoint.
 *
 * The program is linked with a wrapper around literals_decode. Where that declines a frame, the
 * decoder hands it to libzstd, so both sides run the same code but for that one step. Each round
 * restores once with each side, from the page cache and from the disk, and they take turns to go
 * first. The targets are in memory already, as a model's are. */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ckptd.h"
#include "common/codec/literals.h"
#include "common/fs/file.h"
#include "common/util/clock.h"
#include "common/util/size.h"
#include "common/util/text.h"

enum { DEFAULT_ROUNDS = 15, MAX_ROUNDS = 99 };
enum { OWN_READER, LIBZSTD, SIDES };
enum { WARM, COLD, CACHE_STATES };

typedef struct workload {
    ckptd_reader *reader; /* owns the tensors' names and shapes */
    ckptd_tensor *tensors;
    size_t count;
} workload;

static bool uses_own_reader;
static atomic_bool was_reader_used;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
__typeof__(literals_decode) __real_literals_decode, __wrap_literals_decode;

bool __wrap_literals_decode(const kernels *set, huffman_table *table, const uint8_t *frame,
                            size_t size, uint8_t *plane, size_t count)
{
    if (!uses_own_reader || !__real_literals_decode(set, table, frame, size, plane, count)) {
        return false;
    }
    if (!was_reader_used) {
        was_reader_used = true;
    }
    return true;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static ckptd_code make_targets(const char *path, workload *work, ckptd_error *error)
{
    TRY(ckptd_reader_open(path, NULL, &work->reader, error));
    const size_t entries = ckptd_reader_count(work->reader);
    work->tensors = calloc(entries + 1, sizeof *work->tensors);
    if (work->tensors == NULL) {
        return error_no_memory(error);
    }
    for (; work->count < entries; work->count++) {
        const ckptd_entry *entry = ckptd_reader_entry(work->reader, work->count);
        ckptd_tensor *target = &work->tensors[work->count];
        *target = CKPTD_TENSOR_INIT;
        target->name = entry->name;
        target->dtype = entry->dtype;
        target->ndim = entry->ndim;
        target->shape = entry->shape;
        target->size_bytes = entry->size_bytes;
        target->data = aligned_alloc(64, 64 * (entry->size_bytes / 64 + 1));
        if (target->data == NULL) {
            return error_no_memory(error);
        }
    }
    return CKPTD_OK;
}

static void free_targets(workload *work)
{
    for (size_t i = 0; i < work->count; i++) {
        free(work->tensors[i].data);
    }
    free(work->tensors);
    ckptd_reader_close(work->reader);
}

/* Drops a checkpoint's files from the page cache, or reads them into it. */
static ckptd_code set_cache(const char *path, int state, ckptd_error *error)
{
    static char block[MIB];
    folder checkpoint;
    folder_items list = {0};
    TRY(folder_open(path, &checkpoint, error));
    ckptd_code code = folder_list(&checkpoint, &list, error);
    for (size_t i = 0; code == CKPTD_OK && i < list.count; i++) {
        if (list.items[i].is_folder) {
            continue;
        }
        file each = FILE_CLOSED;
        uint64_t size_bytes = 0;
        code = file_open(&checkpoint, list.items[i].name, &each, &size_bytes, error);
        if (code == CKPTD_OK && state == COLD) {
            posix_fadvise(each.fd, 0, 0, POSIX_FADV_DONTNEED);
        }
        for (uint64_t at = 0; code == CKPTD_OK && state == WARM && at < size_bytes; at += MIB) {
            code = file_read(&each, block, size_min(MIB, size_bytes - at), at, error);
        }
        file_close(&each);
    }
    folder_items_free(&list);
    folder_close(&checkpoint);
    return code;
}

static ckptd_code restore(const workload *work, int state, int side, double *spent_ms,
                          ckptd_error *error)
{
    const char *path = ckptd_reader_info(work->reader)->path;
    TRY(set_cache(path, state, error));
    uses_own_reader = side == OWN_READER;
    const uint64_t began_ns = clock_ns();
    ckptd_reader *reader = NULL;
    TRY(ckptd_reader_open(path, NULL, &reader, error));
    const ckptd_code code = ckptd_reader_read(reader, work->tensors, work->count, error);
    ckptd_reader_close(reader);
    *spent_ms = (double)(clock_ns() - began_ns) / NS_PER_MS;
    return code;
}

static int compare_doubles(const void *left, const void *right)
{
    return COMPARE(*(const double *)left, *(const double *)right);
}

/* Sorts the samples. Returns their median. */
static double print_samples(const char *name, double *samples_ms, size_t rounds)
{
    qsort(samples_ms, rounds, sizeof *samples_ms, compare_doubles);
    const double median_ms = (samples_ms[(rounds - 1) / 2] + samples_ms[rounds / 2]) / 2;
    printf("  %s %.0f ms (%.0f to %.0f)", name, median_ms, samples_ms[0], samples_ms[rounds - 1]);
    return median_ms;
}

static void print_comparison(const char *name, double samples_ms[SIDES][MAX_ROUNDS], size_t rounds)
{
    size_t wins = 0;
    for (size_t i = 0; i < rounds; i++) {
        wins += samples_ms[OWN_READER][i] < samples_ms[LIBZSTD][i];
    }
    printf("%s:", name);
    const double own_ms = print_samples("own reader", samples_ms[OWN_READER], rounds);
    const double libzstd_ms = print_samples("libzstd", samples_ms[LIBZSTD], rounds);
    printf("  ratio %.2f, faster in %zu of %zu rounds\n", own_ms / libzstd_ms, wins, rounds);
}

static ckptd_code compare(const workload *work, size_t rounds, ckptd_error *error)
{
    double samples_ms[CACHE_STATES][SIDES][MAX_ROUNDS];
    double first_ms = 0; /* pays for the targets' page faults */
    TRY(restore(work, WARM, OWN_READER, &first_ms, error));
    if (!was_reader_used) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "the Huffman reader decoded nothing: save floats with the codec `auto`");
    }
    for (size_t round = 0; round < rounds; round++) {
        for (int state = WARM; state < CACHE_STATES; state++) {
            for (size_t turn = 0; turn < SIDES; turn++) {
                const int side = (int)((round + turn) % SIDES);
                TRY(restore(work, state, side, &samples_ms[state][side][round], error));
            }
        }
    }
    const ckptd_info *info = ckptd_reader_info(work->reader);
    printf("%s stored in %s; medians and ranges\n", text_size(info->raw_bytes).text,
           text_size(info->stored_bytes).text);
    print_comparison("warm", samples_ms[WARM], rounds);
    print_comparison("cold", samples_ms[COLD], rounds);
    return CKPTD_OK;
}

int main(int argc, char **argv)
{
    uint64_t rounds = DEFAULT_ROUNDS;
    const char *rest = argc == 3 ? text_parse_count(argv[2], &rounds) : "";
    if (argc < 2 || argc > 3 || rest == NULL || *rest != '\0' || rounds < 1 ||
        rounds > MAX_ROUNDS) {
        fputs("usage: huffman_reader RUN [ROUNDS], with 1 to 99 rounds\n", stderr);
        return 2;
    }
    workload work = {0};
    ckptd_error error;
    ckptd_code code = make_targets(argv[1], &work, &error);
    if (code == CKPTD_OK) {
        code = compare(&work, rounds, &error);
    }
    free_targets(&work);
    if (code != CKPTD_OK) {
        fprintf(stderr, "huffman_reader: %s\n", error.message);
        return 1;
    }
    return 0;
}
