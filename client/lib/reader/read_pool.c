#include "client/lib/reader/read_pool.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "common/format/required_file.h"
#include "common/util/clock.h"
#include "common/util/hooks.h"
#include "common/util/pages.h"
#include "common/util/thread.h"

/* Small reads are not worth the huge pages that zeroing a large buffer would cost. */
#define SMALL_JOB_BYTES MIB

struct crew {
    const ckptd_reader *reader;
    crew_task run;
    void *context;
    size_t task_count;
    uint64_t total_bytes;
    _Atomic size_t next_task;
    _Atomic uint64_t done_bytes;
    atomic_bool stopped;
    ckptd_error *failure; /* written by whoever sets `stopped` */
    uint64_t polled_ms;   /* the calling thread's */
};

static char *allocate(const crew *team, size_t size_bytes)
{
    char *bytes = pages_allocate(size_bytes);
    if (bytes != NULL && team->total_bytes < SMALL_JOB_BYTES) {
        madvise(bytes, size_bytes, MADV_NOHUGEPAGE);
    }
    return bytes;
}

static void work(void *argument, unsigned member)
{
    crew *team = argument;
    hand own = {.team = team, .reader = team->reader, .number = member, .pack.fd = -1};
    own.decoder = chunk_decoder_create();
    char *memory = allocate(team, CHUNK_BYTES + HAND_READ_BYTES);
    ckptd_error error;
    ckptd_code code = CKPTD_OK;
    if (own.decoder == NULL || memory == NULL) {
        code = error_no_memory(&error);
    } else {
        own.scratch = memory;
        own.stored = memory + CHUNK_BYTES;
    }
    for (size_t task = 0; code == CKPTD_OK && !atomic_load(&team->stopped) &&
                          (task = atomic_fetch_add(&team->next_task, 1)) < team->task_count;) {
        code = team->run(team->context, &own, task, &error);
    }
    if (code != CKPTD_OK && !atomic_exchange(&team->stopped, true)) {
        *team->failure = error;
    }
    file_close(&own.pack);
    chunk_decoder_free(own.decoder);
    if (memory != NULL) {
        munmap(memory, CHUNK_BYTES + HAND_READ_BYTES);
    }
}

unsigned read_pool_size(const ckptd_reader *reader, size_t task_count)
{
    return (unsigned)size_max(size_min(reader->options.threads, task_count), 1);
}

static void report_progress(const crew *team)
{
    const ckptd_hooks *hooks = &team->reader->options.hooks;
    if (hooks->progress != NULL) {
        hooks->progress(hooks->user, atomic_load(&team->done_bytes), team->total_bytes);
    }
}

ckptd_code read_pool_run(const ckptd_reader *reader, size_t task_count, uint64_t total_bytes,
                         crew_task run, void *context, ckptd_error *error)
{
    crew team = {.reader = reader,
                 .run = run,
                 .context = context,
                 .task_count = task_count,
                 .total_bytes = total_bytes,
                 .failure = error};
    if (task_count > 0) {
        thread_team(read_pool_size(reader, task_count), work, &team);
    }
    if (atomic_load(&team.stopped)) {
        return reader_explain(reader, error);
    }
    report_progress(&team);
    return CKPTD_OK;
}

static ckptd_code turn_to_pack(hand *own, uint32_t pack, ckptd_error *error)
{
    if (own->pack.fd >= 0 && own->pack_number == pack) {
        return CKPTD_OK;
    }
    file_close(&own->pack);
    own->pack_number = pack;
    const ckptd_reader *reader = own->reader;
    return checkpoint_index_open_pack(&reader->checkpoint, &reader->index, pack, &own->pack, error);
}

ckptd_code hand_read(hand *own, uint32_t pack, uint64_t offset, size_t size_bytes,
                     ckptd_error *error)
{
    TRY(turn_to_pack(own, pack, error));
    return file_read(&own->pack, own->stored, size_bytes, offset, error);
}

static ckptd_code blame_chunk(const hand *own, const piece *which, ckptd_error *error)
{
    error_format_prefix(error, "tensor '%s', the chunk at byte %" PRIu64, which->part->name,
                        which->chunk->offset);
    return required_file_blame(&own->pack, error);
}

ckptd_code hand_decode(hand *own, const piece *which, const char *stored, void *raw,
                       ckptd_error *error)
{
    if (chunk_decode(own->decoder, stored, which->chunk->stored_bytes, raw, which->raw_bytes,
                     which->chunk->hash, error) != CKPTD_OK) {
        return blame_chunk(own, which, error);
    }
    return hand_count(own, which, error);
}

typedef struct chunk_in_pack {
    const file *pack;
    uint64_t offset;
    ckptd_error failure; /* of a read, which names the pack by itself */
} chunk_in_pack;

static ckptd_code read_part(void *context, void *bytes, size_t size, size_t offset,
                            ckptd_error *error)
{
    chunk_in_pack *from = context;
    if (file_read(from->pack, bytes, size, from->offset + offset, error) != CKPTD_OK) {
        from->failure = *error;
    }
    return from->failure.code;
}

ckptd_code hand_read_and_decode(hand *own, const piece *which, void *raw, ckptd_error *error)
{
    const chunk_place *chunk = which->chunk;
    TRY(turn_to_pack(own, chunk->pack, error));
    /* A network filesystem asks for large reads, since each is a round trip. */
    if (own->pack.preferred_bytes > HAND_PIECE_BYTES) {
        TRY(hand_read(own, chunk->pack, chunk->offset, chunk->stored_bytes, error));
        return hand_decode(own, which, own->stored, raw, error);
    }
    chunk_in_pack from = {.pack = &own->pack, .offset = chunk->offset};
    const chunk_source stored = {read_part, &from, chunk->stored_bytes, HAND_PIECE_BYTES,
                                 (uint8_t *)own->stored};
    if (chunk_decode_from(own->decoder, &stored, raw, which->raw_bytes, chunk->hash, error) ==
        CKPTD_OK) {
        return hand_count(own, which, error);
    }
    if (from.failure.code == CKPTD_OK) {
        return blame_chunk(own, which, error);
    }
    *error = from.failure;
    return error_code(error);
}

ckptd_code hand_count(hand *own, const piece *which, ckptd_error *error)
{
    crew *team = own->team;
    atomic_fetch_add(&team->done_bytes, which->raw_bytes);
    if (own->number == 0 && clock_ms() - team->polled_ms >= HOOKS_POLL_MS) {
        team->polled_ms = clock_ms();
        report_progress(team);
        TRY(hooks_check(&own->reader->options.hooks, error));
    }
    return atomic_load(&team->stopped) ? error_set(error, CKPTD_ERR_INTERRUPTED, "stopped")
                                       : CKPTD_OK;
}
