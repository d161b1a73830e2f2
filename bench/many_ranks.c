/* How the commit, and one rank's planning of a restore, grow with the number of ranks.
 *
 * The parts are real: each rank has a pack and an index, written with the daemon's own calls, that
 * hold its rows of every tensor. Only the tensors are small, as neither step touches their data. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/codec/chunk.h"
#include "common/reader/reader.h"
#include "common/repo/commit.h"
#include "common/util/clock.h"
#include "common/util/text.h"

#define EPOCH_PATH ".pending"
#define SAVE_NAME "save"

enum { TENSORS = 150, ROWS = 2, COLUMNS = 4, SIZES = 2, MAX_ROUNDS = 99 };

/* One rank's rows of every tensor. */
typedef struct shards {
    ckptd_tensor tensors[TENSORS];
    char names[TENSORS][64];
    uint64_t shape[2];
    uint64_t offset[2];
    uint64_t extent[2];
    int32_t values[TENSORS][ROWS * COLUMNS];
} shards;

typedef struct trial {
    uint64_t ranks;
    folder run;
    double commit_ms[MAX_ROUNDS];
    double plan_ms[MAX_ROUNDS];
} trial;

static void describe(shards *own, uint64_t rank, uint64_t ranks)
{
    *own = (shards){
        .shape = {ranks * ROWS, COLUMNS}, .offset = {rank * ROWS, 0}, .extent = {ROWS, COLUMNS}};
    for (size_t i = 0; i < TENSORS; i++) {
        snprintf(own->names[i], sizeof own->names[i], "model/layers.%zu.block.%zu.weight", i / 12,
                 i % 12);
        own->tensors[i] = (ckptd_tensor){.struct_size = sizeof(ckptd_tensor),
                                         .name = own->names[i],
                                         .dtype = CKPTD_INT32,
                                         .ndim = 2,
                                         .shape = own->shape,
                                         .data = own->values[i],
                                         .size_bytes = sizeof own->values[i],
                                         .part = CKPTD_BOX,
                                         .part_offset = own->offset,
                                         .part_extent = own->extent};
        own->values[i][0] = (int32_t)(rank * TENSORS + i + 1);
    }
}

static ckptd_code write_pack(const folder *save, uint32_t rank, const shards *own,
                             chunk_encoder *encoder, index_writer *index, ckptd_error *error)
{
    char bytes[sizeof own->values + TENSORS * CHUNK_OVERHEAD_BYTES];
    size_t size = 0;
    for (size_t i = 0; i < TENSORS; i++) {
        const chunk_summary made =
            chunk_encode(encoder, CKPTD_CODEC_AUTO, CKPTD_INT32, own->values[i],
                         sizeof own->values[i], bytes + size);
        index_add_tensor(index, &own->tensors[i]);
        index_add_chunk(index, &(chunk_place){size, 0, (uint32_t)made.stored_size, made.hash},
                        false);
        size += made.stored_size;
    }
    index_add_pack(index, 0, &(file_record){size, hash_bytes(bytes, size)}, false);
    file pack;
    TRY(file_create(save, name_pack(rank, 0).text, false, &pack, error));
    ckptd_code code = file_write(&pack, bytes, size, 0, error);
    code = code == CKPTD_OK ? file_finish(&pack, error) : code;
    file_close(&pack);
    return code;
}

static ckptd_code write_parts(const folder *save, uint32_t ranks, ckptd_error *error)
{
    const save_meta meta = {
        .epoch = 1, .sequence = 1, .writer = token_make(), .lineage = 1, .step = 1, .ranks = ranks};
    chunk_encoder *encoder = chunk_encoder_create();
    ckptd_code code = encoder == NULL ? error_no_memory(error) : CKPTD_OK;
    for (uint32_t rank = 0; code == CKPTD_OK && rank < ranks; rank++) {
        shards own;
        describe(&own, rank, ranks);
        index_writer index;
        code = index_begin(&index, save, rank, &meta, "auto", error);
        code = code == CKPTD_OK ? write_pack(save, rank, &own, encoder, &index, error) : code;
        code = code == CKPTD_OK ? index_finish(&index, error) : code;
        index_writer_free(&index);
    }
    chunk_encoder_free(encoder);
    return code;
}

static ckptd_code set_up(const folder *top, const char *name, trial *own, ckptd_error *error)
{
    folder epoch;
    folder save;
    TRY(folder_make_in(top, name, &own->run, NULL, error));
    TRY(folder_make_in(&own->run, EPOCH_PATH, &epoch, NULL, error));
    ckptd_code code = folder_make_in(&epoch, SAVE_NAME, &save, NULL, error);
    code = code == CKPTD_OK ? write_parts(&save, (uint32_t)own->ranks, error) : code;
    folder_close(&save);
    folder_close(&epoch);
    return code;
}

static double elapsed_ms(uint64_t began_ns)
{
    return (double)(clock_ns() - began_ns) / (double)NS_PER_MS;
}

static ckptd_code time_commit(const trial *own, double *time_ms, ckptd_error *error)
{
    folder save;
    commit_result result;
    const uint64_t began_ns = clock_ns();
    TRY(folder_open_in(&own->run, EPOCH_PATH "/" SAVE_NAME, &save, error));
    catalog list = {0};
    const ckptd_code code =
        commit_save(&own->run, &list, EPOCH_PATH, SAVE_NAME, &save, &result, error);
    *time_ms = elapsed_ms(began_ns);
    catalog_free(&list);
    folder_close(&save);
    return code;
}

/* Opens the reader as a handle does, and plans the reads. Off the clock, it then makes them. */
static ckptd_code time_plan(const trial *own, double *time_ms, ckptd_error *error)
{
    ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
    options.rank = own->ranks / 2;
    shards wanted;
    shards saved;
    describe(&wanted, options.rank, own->ranks);
    describe(&saved, options.rank, own->ranks);
    memset(wanted.values, 0, sizeof wanted.values);

    ckptd_reader *reader = NULL;
    read_plan pieces;
    const uint64_t began_ns = clock_ns();
    TRY(reader_open_run(&own->run, &options, true, &reader, error));
    ckptd_code code = read_plan_for_tensors(&reader->current.index, own->run.path, wanted.tensors,
                                            TENSORS, &pieces, error);
    *time_ms = elapsed_ms(began_ns);

    code = code == CKPTD_OK ? ckptd_reader_read(reader, wanted.tensors, TENSORS, error) : code;
    free(pieces.items);
    ckptd_reader_close(reader);
    TRY(code);
    return pieces.count == TENSORS && memcmp(wanted.values, saved.values, sizeof saved.values) == 0
               ? CKPTD_OK
               : error_set(error, CKPTD_ERR_MISMATCH, "the rank did not get just its own rows");
}

static ckptd_code run_round(trial *own, uint64_t round, ckptd_error *error)
{
    TRY(time_commit(own, &own->commit_ms[round], error));
    TRY(time_plan(own, &own->plan_ms[round], error));
    TRY(folder_rename(&own->run, name_checkpoint(1, 1).text, EPOCH_PATH "/" SAVE_NAME, error));
    TRY(folder_remove(&own->run, EPOCH_PATH "/" SAVE_NAME "/" NAME_MANIFEST, error));
    return folder_sync(&own->run, error);
}

static ckptd_code measure(const folder *top, trial *trials, uint64_t rounds, ckptd_error *error)
{
    for (size_t size = 0; size < SIZES; size++) {
        TRY(set_up(top, name_number(size).text, &trials[size], error));
    }
    for (uint64_t turn = 0; turn < rounds * SIZES; turn++) {
        TRY(run_round(&trials[turn % SIZES], turn / SIZES, error));
    }
    return CKPTD_OK;
}

static ckptd_code measure_in(const char *path, trial *trials, uint64_t rounds, ckptd_error *error)
{
    char name[64];
    snprintf(name, sizeof name, "many-ranks-%s", token_make().text);
    folder parent;
    folder top;
    TRY(folder_open(path, &parent, error));
    ckptd_code code = folder_make_in(&parent, name, &top, NULL, error);
    code = code == CKPTD_OK ? measure(&top, trials, rounds, error) : code;
    for (size_t size = 0; size < SIZES; size++) {
        folder_close(&trials[size].run);
    }
    ckptd_error ignored;
    folder_close(&top);
    folder_remove(&parent, name, &ignored);
    folder_close(&parent);
    return code;
}

static int compare_times(const void *left, const void *right)
{
    const double a = *(const double *)left;
    const double b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median(double *times, uint64_t count)
{
    qsort(times, count, sizeof *times, compare_times);
    return (times[(count - 1) / 2] + times[count / 2]) / 2;
}

static void report(trial *trials, unsigned rounds, bool as_json)
{
    double commit_ms[SIZES];
    double plan_ms[SIZES];
    printf(as_json ? "{\"tensors\":%d,\"rounds\":%u,\"sizes\":["
                   : "%d sharded tensors, medians of %u rounds\n",
           TENSORS, rounds);
    for (size_t size = 0; size < SIZES; size++) {
        commit_ms[size] = median(trials[size].commit_ms, rounds);
        plan_ms[size] = median(trials[size].plan_ms, rounds);
        printf(as_json ? "%s{\"ranks\":%u,\"commit_ms\":%.3f,\"plan_ms\":%.3f}"
                       : "%s%6u ranks: commit %8.1f ms, planning %8.1f ms\n",
               as_json && size > 0 ? "," : "", (unsigned)trials[size].ranks, commit_ms[size],
               plan_ms[size]);
    }
    printf(as_json ? "],\"commit_ratio\":%.3f,\"plan_ratio\":%.3f}\n"
                   : "       ratio: commit %8.2f,    planning %8.2f\n",
           commit_ms[1] / commit_ms[0], plan_ms[1] / plan_ms[0]);
}

/* Gives what follows `prefix` and a number from 1 to `most`, or NULL. */
static const char *read_count(const char *text, const char *prefix, uint64_t most, uint64_t *value)
{
    const char *rest = text != NULL && strncmp(text, prefix, strlen(prefix)) == 0
                           ? text_parse_count(text + strlen(prefix), value)
                           : NULL;
    return rest != NULL && *value >= 1 && *value <= most ? rest : NULL;
}

int main(int argc, char **argv)
{
    static trial trials[SIZES] = {{.ranks = 102, .run.fd = -1}, {.ranks = 1024, .run.fd = -1}};
    uint64_t rounds = 5;
    bool as_json = false;
    bool understood = argc > 1 && argv[1][0] != '-';
    for (int i = 2; understood && i < argc; i++) {
        const char *rest = read_count(argv[i], "--ranks=", CKPTD_MAX_RANKS, &trials[0].ranks);
        rest = rest != NULL ? read_count(rest, ",", CKPTD_MAX_RANKS, &trials[1].ranks)
                            : read_count(argv[i], "--rounds=", MAX_ROUNDS, &rounds);
        as_json |= strcmp(argv[i], "--json") == 0;
        understood = strcmp(argv[i], "--json") == 0 || (rest != NULL && *rest == '\0');
    }
    if (!understood) {
        fputs("Usage: many_ranks DIRECTORY [--json] [--rounds=N] [--ranks=FEW,MANY]\n", stderr);
        return 2;
    }
    ckptd_error error;
    if (measure_in(argv[1], trials, rounds, &error) != CKPTD_OK) {
        fprintf(stderr, "many_ranks: %s\n", error.message);
        return 1;
    }
    report(trials, (unsigned)rounds, as_json);
    return 0;
}
