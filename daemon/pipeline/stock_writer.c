/* The file is made in order, one buffer at a time:
 *
 *     filled from the frame and the slot, and hashed (encode pool) -> written (I/O pool)
 *
 * Each piece is copied first, and then hashed, summed and searched for NaN while it is in the
 * cache. So the hashes are those of the file, even if the client changes its slot. Writes overlap
 * with the filling of later buffers. In a save in windows, the filling stops where the data ends so
 * far, and goes on in the same buffer.
 *
 * The first failure wins. Writes that are under way are awaited, and the caller discards the file.
 */
#include "daemon/pipeline/stock_writer.h"

#include <assert.h>
#include <libdeflate.h>
#include <stdlib.h>
#include <string.h>

#include "common/codec/simd/kernels.h"
#include "common/interop/stock_frame.h"
#include "common/tensor/strided.h"
#include "common/util/clock.h"

#define BUFFER_BYTES CHUNK_BYTES
#define PIECE_BYTES (64 * KIB)

/* It bounds the time that one sync can take without visible progress. */
#define SYNC_BYTES (512 * MIB)

#define MAX_FILE_BYTES (UINT64_C(1) << 45)

typedef struct stock_writer stock_writer;

typedef struct file_block {
    pool_task task;
    stock_writer *owner;
    bool is_busy; /* guarded by the window's mutex */
    char *bytes;
    uint64_t offset; /* in the file */
    size_t size_bytes;
    size_t raw_bytes; /* of those, the tensors' */
} file_block;

/* What comes next, once the frame's bytes so far are out. */
typedef enum file_phase { PHASE_BEFORE, PHASE_DATA, PHASE_END } file_phase;

struct stock_writer {
    hash_stream file_hash;
    hash_stream chunk_hash;
    const stock_writer_input *input;
    const file *output;
    stock_frame frame;
    chunk_list chunks;
    heartbeat alive;
    ckptd_error failure; /* guarded by the window's mutex */

    /* The filling's. Only one buffer is filled at a time. */
    file_phase phase;
    buffer framing;
    size_t framing_taken;
    size_t tensor;
    uint64_t tensor_taken;
    size_t chunk;
    uint32_t crc;
    uint64_t filled_bytes; /* of the window, when the filling started */
};

/* Where in the slot the next data lies. */
static uint64_t slot_position(const stock_writer *self)
{
    const table *layout = self->input->layout;
    if (self->tensor == layout->count) {
        return self->input->window->data_bytes;
    }
    return layout->offsets[self->tensor] + self->tensor_taken;
}

static bool is_finished(const stock_writer *self)
{
    return self->phase == PHASE_END && self->framing_taken == self->framing.size;
}

static bool needs_data(const stock_writer *self)
{
    return self->phase == PHASE_DATA && self->framing_taken == self->framing.size &&
           self->tensor_taken < self->input->layout->tensors[self->tensor].size_bytes;
}

static void frame_next(stock_writer *self)
{
    const table *layout = self->input->layout;
    const ckptd_tensor *tensor = &layout->tensors[self->tensor];
    self->framing.size = self->framing_taken = 0;
    if (self->tensor == layout->count) {
        stock_frame_tail(&self->frame, &self->framing);
        self->phase = PHASE_END;
    } else if (tensor->alias_of != NULL) {
        self->tensor++;
    } else if (self->phase == PHASE_BEFORE) {
        stock_frame_before(&self->frame, tensor, &self->framing);
        self->phase = PHASE_DATA;
    } else {
        stock_frame_after(&self->frame, tensor, self->crc, &self->framing);
        self->phase = PHASE_BEFORE;
        self->tensor++;
        self->tensor_taken = self->crc = 0;
    }
}

static void copy_data(const stock_writer *self, char *target, size_t size_bytes)
{
    const stock_writer_input *input = self->input;
    const uint64_t ring_bytes = input->window->ring_bytes;
    strided order;
    if (ring_bytes > 0) {
        memcpy(target, input->slot + slot_position(self) % ring_bytes, size_bytes);
    } else if (strided_of(&input->layout->tensors[self->tensor], &order)) {
        strided_gather(&order, input->slot + input->layout->offsets[self->tensor],
                       self->tensor_taken, size_bytes, target);
    } else {
        memcpy(target, input->slot + slot_position(self), size_bytes);
    }
}

/* Returns how many bytes it has put after the block's. That is 0 if the window has no more yet. */
static size_t take_data(stock_writer *self, file_block *block)
{
    const ckptd_tensor *tensor = &self->input->layout->tensors[self->tensor];
    chunk_desc *chunk = &self->chunks.all.items[self->chunk];
    const size_t chunk_taken = self->tensor_taken % CHUNK_BYTES;
    const uint64_t available =
        self->filled_bytes - size_min(slot_position(self), self->filled_bytes);
    size_t size_bytes = size_min(size_min(chunk->raw_bytes - chunk_taken, available),
                                 size_min(BUFFER_BYTES - block->size_bytes, PIECE_BYTES));
    size_bytes -= size_bytes % ckptd_dtype_size(tensor->dtype);
    if (size_bytes == 0) {
        return 0;
    }
    if (chunk_taken == 0) {
        chunk->place = (chunk_place){.offset = block->offset + block->size_bytes,
                                     .stored_bytes = chunk->raw_bytes};
        chunk->has_nan = false;
        hash_start(&self->chunk_hash);
    }
    char *piece = block->bytes + block->size_bytes;
    copy_data(self, piece, size_bytes);
    hash_update(&self->chunk_hash, piece, size_bytes);
    chunk->has_nan = chunk->has_nan || kernels_best()->has_nan(tensor->dtype, piece, size_bytes);
    if (self->frame.format == CKPTD_TORCH_ZIP) {
        self->crc = libdeflate_crc32(self->crc, piece, size_bytes);
    }
    if (chunk_taken + size_bytes == chunk->raw_bytes) {
        chunk->place.hash = hash_digest(&self->chunk_hash);
        self->chunk++;
    }
    self->tensor_taken += size_bytes;
    block->raw_bytes += size_bytes;
    return size_bytes;
}

static size_t take_framing(stock_writer *self, file_block *block)
{
    const size_t size_bytes =
        size_min(self->framing.size - self->framing_taken, BUFFER_BYTES - block->size_bytes);
    memcpy(block->bytes + block->size_bytes, self->framing.data + self->framing_taken, size_bytes);
    self->framing_taken += size_bytes;
    return size_bytes;
}

/* `error` may be NULL. The block may be used again as soon as this unlocks. */
static void end_task(file_block *block, const ckptd_error *error)
{
    stock_writer *self = block->owner;
    stream_window *window = self->input->window;
    pthread_mutex_lock(&window->mutex);
    if (error != NULL && self->failure.code == CKPTD_OK) {
        self->failure = *error;
    }
    block->is_busy = false;
    pthread_cond_signal(&window->changed);
    pthread_mutex_unlock(&window->mutex);
}

static void fill_block(pool_task *task, unsigned worker)
{
    (void)worker;
    file_block *block = CONTAINER_OF(task, file_block, task);
    stock_writer *self = block->owner;
    while (block->size_bytes < BUFFER_BYTES && !is_finished(self) && !self->framing.failed) {
        size_t size_bytes = 0;
        if (self->framing_taken < self->framing.size) {
            size_bytes = take_framing(self, block);
        } else if (!needs_data(self)) {
            frame_next(self);
        } else if ((size_bytes = take_data(self, block)) == 0) {
            break;
        }
        hash_update(&self->file_hash, block->bytes + block->size_bytes, size_bytes);
        block->size_bytes += size_bytes;
    }
    end_task(block, NULL);
}

static void write_block(pool_task *task, unsigned worker)
{
    (void)worker;
    file_block *block = CONTAINER_OF(task, file_block, task);
    stock_writer *self = block->owner;
    const size_t size_bytes = size_round_up(block->size_bytes, file_alignment());
    memset(block->bytes + block->size_bytes, 0, size_bytes - block->size_bytes);
    rate_limit_await(&self->input->shared->writing, size_bytes, &self->alive);
    ckptd_error error;
    const ckptd_code code =
        file_write(self->output, block->bytes, size_bytes, block->offset, &error);
    atomic_fetch_add(self->input->done_bytes, block->raw_bytes);
    end_task(block, code != CKPTD_OK ? &error : NULL);
}

static void submit(file_block *block, pool *where, void (*run)(pool_task *, unsigned))
{
    block->is_busy = true;
    block->task.run = run;
    pool_submit(where, &block->task);
}

/* Returns the first failure of any task so far. */
static ckptd_code await_block(stock_writer *self, const file_block *block, ckptd_error *error)
{
    stream_window *window = self->input->window;
    pthread_mutex_lock(&window->mutex);
    while (block->is_busy) {
        pthread_cond_wait(&window->changed, &window->mutex);
    }
    const ckptd_code code = self->failure.code;
    if (code != CKPTD_OK) {
        *error = self->failure;
    }
    pthread_mutex_unlock(&window->mutex);
    return code;
}

/* Waits until the next element is in the slot, if it is one that comes next. */
static ckptd_code await_data(stock_writer *self, ckptd_error *error)
{
    stream_window *window = self->input->window;
    uint64_t needed_bytes = 0;
    if (needs_data(self)) {
        needed_bytes =
            slot_position(self) + ckptd_dtype_size(self->frame.tensors[self->tensor].dtype);
    }
    pthread_mutex_lock(&window->mutex);
    while (window->filled_bytes < needed_bytes && window->failure.code == CKPTD_OK) {
        pthread_cond_wait(&window->changed, &window->mutex);
    }
    self->filled_bytes = window->filled_bytes;
    const ckptd_code code = window->failure.code;
    if (code != CKPTD_OK) {
        *error = window->failure;
    }
    pthread_mutex_unlock(&window->mutex);
    return code;
}

static ckptd_code fill(stock_writer *self, file_block *block, uint64_t offset, ckptd_error *error)
{
    const stock_writer_input *input = self->input;
    TRY(await_block(self, block, error));
    if (block->bytes == NULL) {
        TRY(encode_pool_borrow_buffer(input->shared, &block->bytes, error));
    }
    *block = (file_block){.owner = self, .bytes = block->bytes, .offset = offset};
    while (block->size_bytes < BUFFER_BYTES && !is_finished(self)) {
        TRY(await_data(self, error));
        submit(block, input->shared->workers, fill_block);
        TRY(await_block(self, block, error));
        if (self->framing.failed) {
            return error_no_memory(error);
        }
        stream_window_consume(input->window, slot_position(self));
    }
    return CKPTD_OK;
}

static ckptd_code run_blocks(stock_writer *self, file_block *blocks, unsigned count,
                             ckptd_error *error)
{
    hash_start(&self->file_hash);
    stock_frame_head(&self->frame, &self->framing);
    for (uint64_t offset = 0; !is_finished(self); offset += BUFFER_BYTES) {
        file_block *block = &blocks[offset / BUFFER_BYTES % count];
        TRY(fill(self, block, offset, error));
        submit(block, self->input->io, write_block);
        if (offset > 0 && offset % SYNC_BYTES == 0) {
            TRY(file_sync(self->output, error));
        }
    }
    assert(self->frame.offset == self->frame.size_bytes);
    return CKPTD_OK;
}

static ckptd_code write_contents(stock_writer *self, ckptd_error *error)
{
    encode_pool *shared = self->input->shared;
    const uint64_t size_bytes = self->frame.size_bytes;
    const unsigned count = encode_pool_take_buffers(
        shared, (unsigned)size_min(shared->save_buffers, size_bytes / BUFFER_BYTES + 1));
    file_block *blocks = calloc(count, sizeof *blocks);
    if (blocks == NULL) {
        encode_pool_return_buffers(shared, count);
        return error_no_memory(error);
    }
    if (size_bytes > BUFFER_BYTES) {
        file_reserve(self->output, size_round_up(size_bytes, file_alignment()));
    }
    ckptd_code code = run_blocks(self, blocks, count, error);
    for (unsigned i = 0; i < count && blocks[i].bytes != NULL; i++) {
        ckptd_error failure;
        if (await_block(self, &blocks[i], &failure) != CKPTD_OK && code == CKPTD_OK) {
            *error = failure;
            code = error_code(error);
        }
        encode_pool_give_back_buffer(shared, blocks[i].bytes);
    }
    free(blocks);
    encode_pool_return_buffers(shared, count);
    TRY(code);
    return file_truncate(self->output, size_bytes, error);
}

static ckptd_code make_index(const stock_writer *self, const pack_line *line, index_writer *index,
                             ckptd_error *error)
{
    index_writer_free(index);
    TRY(index_begin(index, NULL, 0, self->input->meta, "none", error));
    TRY(chunk_list_index(&self->chunks, index, error));
    index_add_stock_file(index, line);
    return index_finish(index, error);
}

/* Makes the index with the longest numbers that it could have, to see how much room it needs. */
static ckptd_code measure_index(stock_writer *self, index_writer *index, ckptd_error *error)
{
    for (size_t i = 0; i < self->chunks.all.count; i++) {
        chunk_desc *chunk = &self->chunks.all.items[i];
        chunk->place =
            (chunk_place){.offset = 2 * MAX_FILE_BYTES, .stored_bytes = chunk->raw_bytes};
        chunk->has_nan = true;
    }
    pack_line line = self->input->line;
    line.record.size_bytes = 2 * MAX_FILE_BYTES;
    TRY(make_index(self, &line, index, error));
    buffer encoded = {0};
    stock_frame_encode_index(self->frame.format, index->text.data, &encoded);
    self->frame.index_bytes = encoded.size;
    const bool has_failed = encoded.failed;
    buffer_free(&encoded);
    return has_failed ? error_no_memory(error) : CKPTD_OK;
}

static ckptd_code embed_index(const stock_writer *self, const index_writer *index,
                              ckptd_error *error)
{
    buffer encoded = {0};
    stock_frame_encode_index(self->frame.format, index->text.data, &encoded);
    assert(encoded.size <= self->frame.index_bytes);
    file_use_cache(self->output); /* the index is not aligned */
    const ckptd_code code = encoded.failed ? error_no_memory(error)
                                           : file_write(self->output, encoded.data, encoded.size,
                                                        self->frame.index_offset, error);
    buffer_free(&encoded);
    return code;
}

static ckptd_code write_file(stock_writer *self, index_writer *index, ckptd_error *error)
{
    const stock_writer_input *input = self->input;
    const table *layout = input->layout;
    const bool is_lone = !input->meta->is_capture;
    if (layout->raw_bytes > MAX_FILE_BYTES) {
        return error_set(error, CKPTD_ERR_LIMIT, "it is over 32 TiB");
    }
    TRY(stock_file_check_tensors(input->line.format, layout->tensors, layout->count, error));
    TRY(chunk_list_cut(&self->chunks, SIZE_MAX, error));
    if (is_lone) {
        TRY(measure_index(self, index, error));
    }
    TRY(stock_frame_measure(&self->frame, error));
    TRY(write_contents(self, error));

    pack_line line = input->line;
    line.record = (file_record){self->frame.size_bytes, hash_digest(&self->file_hash)};
    if (is_lone) {
        TRY(make_index(self, &line, index, error));
        TRY(embed_index(self, index, error));
        return file_sync(self->output, error);
    }
    struct stat status;
    TRY(file_sync(self->output, error));
    TRY(folder_stat(self->output->parent, self->output->name, &status, error));
    const short_name stamp = stock_file_stamp(&status);
    line.stamp = stamp.text;
    return make_index(self, &line, index, error);
}

ckptd_code stock_writer_write(const stock_writer_input *input, const file *output,
                              index_writer *index, ckptd_error *error)
{
    *index = (index_writer){.draft = FILE_CLOSED};
    stock_writer self = {.input = input,
                         .output = output,
                         .frame = {.format = input->line.format,
                                   .tensors = input->layout->tensors,
                                   .count = input->layout->count,
                                   .metadata = input->metadata->data,
                                   .metadata_bytes = input->metadata->size_bytes},
                         .chunks = chunk_list_begin(input->layout),
                         .alive = {input->heartbeats, output, clock_ms()}};
    const ckptd_code code = write_file(&self, index, error);
    stock_frame_free(&self.frame);
    chunk_list_free(&self.chunks);
    buffer_free(&self.framing);
    return code;
}
