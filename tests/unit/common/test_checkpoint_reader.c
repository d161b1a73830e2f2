/* Reads a checkpoint that lies in a memory store, with no directory, daemon, slot or CUDA. */
#include <stdlib.h>

#include "common/format/side_file.h"
#include "common/reader/checkpoint_reader.h"
#include "common/store/memory.h"
#include "common/store/posix.h"
#include "tests/support/c/fixture.h"
#include "tests/support/c/tamper.h"

#define PACK "rank-00000-00000.pack"
#define CONFIG_TEXT "{\"layers\":2}"

/* "large" takes two chunks, of which the first is read in steps. */
enum { ROWS = 1100, COLUMNS = 1000, ELEMENTS = ROWS * COLUMNS };

static uint32_t large[ELEMENTS];
static uint32_t small[4] = {1, 2, 3, 4};
static uint32_t restored[ELEMENTS];
static store heap;
static checkpoint_reader reader;

static ckptd_tensor large_at(void *data)
{
    static const uint64_t shape[] = {ROWS, COLUMNS};
    return (ckptd_tensor){.name = "large",
                          .dtype = CKPTD_INT32,
                          .ndim = 2,
                          .shape = shape,
                          .data = data,
                          .size_bytes = sizeof large};
}

static ckptd_tensor small_at(void *data)
{
    static const uint64_t shape[] = {4};
    return (ckptd_tensor){.name = "small",
                          .dtype = CKPTD_INT32,
                          .ndim = 1,
                          .shape = shape,
                          .data = data,
                          .size_bytes = sizeof small};
}

static void add_tensor(index_writer *index, ckptd_tensor tensor, buffer *pack)
{
    static char stored[CHUNK_BYTES + CHUNK_OVERHEAD_BYTES];
    chunk_encoder *encoder = chunk_encoder_create();
    index_add_tensor(index, &tensor);
    for (uint64_t at = 0; at < tensor.size_bytes; at += CHUNK_BYTES) {
        const chunk_summary chunk =
            chunk_encode(encoder, CKPTD_CODEC_AUTO, tensor.dtype, (char *)tensor.data + at,
                         size_min(tensor.size_bytes - at, CHUNK_BYTES), stored);
        index_add_chunk(
            index, &(chunk_place){pack->size, 0, (uint32_t)chunk.stored_size, chunk.hash}, false);
        buffer_append(pack, stored, chunk.stored_size);
    }
    chunk_encoder_free(encoder);
}

static void write_checkpoint(const folder *directory)
{
    static const save_meta meta = {.epoch = 1,
                                   .sequence = 1,
                                   .writer = {"00000000000000aa"},
                                   .lineage = 1,
                                   .step = 7,
                                   .ranks = 1};
    static index_writer index;
    MUST(index_begin(&index, directory, 0, &meta, "auto", &fixture_error));
    file_record record;
    const ckptd_file config = {"config.json", CONFIG_TEXT, sizeof CONFIG_TEXT};
    MUST(side_file_write(directory, &config, &record, &fixture_error));
    index_add_file(&index, config.name, &record);
    buffer pack = {0};
    add_tensor(&index, large_at(large), &pack);
    add_tensor(&index, small_at(small), &pack);
    tamper_write("disk/" PACK, pack.data, pack.size);
    index_add_pack(&index, 0, &(file_record){pack.size, hash_bytes(pack.data, pack.size)}, false);
    buffer_free(&pack);
    MUST(index_finish(&index, &fixture_error));
    index_writer_free(&index);
    manifest root;
    MUST(manifest_gather(posix_store(directory), &root, &fixture_error));
    MUST(manifest_publish(directory, &root, &fixture_error));
    manifest_free(&root);
}

static ckptd_code open_reader(bool opens_packs_lazily)
{
    checkpoint_reader_close(&reader);
    manifest root;
    TRY(manifest_read(heap, &root, &fixture_error));
    const checkpoint_reader_options options = {.opens_packs_lazily = opens_packs_lazily};
    const ckptd_code code = checkpoint_reader_open(&reader, heap, &root, &options, &fixture_error);
    manifest_free(&root);
    return code;
}

static void begin(void)
{
    fixture_begin();
    for (uint32_t i = 0; i < ELEMENTS; i++) {
        large[i] = i * 2654435761U;
    }
    folder directory;
    MUST(folder_create("disk", &directory, &fixture_error));
    write_checkpoint(&directory);
    MUST(memory_store_create("heap", &heap, &fixture_error));
    store_listing files;
    MUST(store_list(posix_store(&directory), &files, &fixture_error));
    for (size_t i = 0; i < files.count; i++) {
        const char *key = files.items[i].key;
        bool created = false;
        MUST(store_clone(posix_store(&directory), key, heap, key, &created, &fixture_error));
    }
    store_listing_free(&files);
    folder_close(&directory);
    tamper_remove("disk");
    MUST(open_reader(false));
}

static void end(void)
{
    checkpoint_reader_close(&reader);
    memory_store_free(heap);
    fixture_end();
}

TestSuite(checkpoint_reader, .init = begin, .fini = end);

static ckptd_code read_one(ckptd_tensor tensor, const device_upload *upload)
{
    return checkpoint_reader_read(&reader, &tensor, 1, upload, &fixture_error);
}

/* In the last chunk, which is that of "small". */
static void damage_pack(void)
{
    store_object pack;
    MUST(store_open(heap, PACK, &pack, &fixture_error));
    char *bytes = malloc(pack.size_bytes);
    MUST(store_read(&pack, bytes, pack.size_bytes, 0, &fixture_error));
    store_close(&pack);
    bytes[pack.size_bytes - 1] ^= 1;
    bool created = false;
    MUST(store_remove(heap, PACK, &fixture_error));
    MUST(store_put_if_absent(heap, PACK, bytes, pack.size_bytes, &created, &fixture_error));
    free(bytes);
}

Test(checkpoint_reader, reads_tensors_and_side_files)
{
    uint32_t four[4] = {0};
    const ckptd_tensor both[] = {small_at(four), large_at(restored)};
    MUST(checkpoint_reader_read(&reader, both, 2, NULL, &fixture_error));
    cr_assert(memcmp(four, small, sizeof small) == 0 && memcmp(restored, large, sizeof large) == 0);
    char config[sizeof CONFIG_TEXT];
    MUST(checkpoint_reader_read_file(&reader, "config.json", config, &fixture_error));
    cr_assert_str_eq(config, CONFIG_TEXT);
    MUST(checkpoint_reader_verify(&reader, &fixture_error));
}

Test(checkpoint_reader, reads_a_column_across_chunks)
{
    ckptd_tensor column = large_at(restored);
    column.part = CKPTD_BOX;
    column.part_offset = (uint64_t[]){0, 17};
    column.part_extent = (uint64_t[]){ROWS, 1};
    column.size_bytes = ROWS * sizeof *large;
    MUST(read_one(column, NULL));
    for (size_t row = 0; row < ROWS; row++) {
        cr_assert_eq(restored[row], large[row * COLUMNS + 17]);
    }
}

Test(checkpoint_reader, a_mismatch_writes_nothing)
{
    ckptd_tensor both[] = {large_at(restored), small_at(small)};
    both[1].name = "other";
    MUST_FAIL(checkpoint_reader_read(&reader, both, 2, NULL, &fixture_error), CKPTD_ERR_MISMATCH,
              "'other' is not in it");
    cr_assert(!reader.counters.wrote_targets && restored[1] == 0);
}

Test(checkpoint_reader, names_a_damaged_object)
{
    damage_pack();
    MUST(read_one(large_at(restored), NULL));
    MUST_FAIL(read_one(small_at(restored), NULL), CKPTD_ERR_DAMAGED,
              "heap/" PACK " is damaged: tensor 'small'");
    MUST_FAIL(checkpoint_reader_verify(&reader, &fixture_error), CKPTD_ERR_DAMAGED, "'small'");
}

Test(checkpoint_reader, misses_a_pack_on_opening_or_lazily_on_reading)
{
    MUST(store_remove(heap, PACK, &fixture_error));
    MUST_FAIL(open_reader(false), CKPTD_ERR_DAMAGED, "heap/" PACK " is missing");
    MUST(open_reader(true));
    MUST_FAIL(read_one(small_at(restored), NULL), CKPTD_ERR_DAMAGED, "heap/" PACK " is missing");
}

static bool copy_small(void *context, const chunk_read *which, void *raw)
{
    (void)context;
    if (!hash_equal(which->chunk->hash, hash_bytes(small, sizeof small))) {
        return false;
    }
    memcpy(raw, small, sizeof small);
    return true;
}

static void count_closing(void *closings)
{
    ++*(int *)closings;
}

Test(checkpoint_reader, takes_from_the_cache_what_that_has)
{
    damage_pack();
    int closings = 0;
    reader.cache = (chunk_cache){copy_small, count_closing, &closings};
    uint32_t four[4] = {0};
    const ckptd_tensor both[] = {small_at(four), large_at(restored)};
    MUST(checkpoint_reader_read(&reader, both, 2, NULL, &fixture_error));
    cr_assert(memcmp(four, small, sizeof small) == 0 && memcmp(restored, large, sizeof large) == 0);
    cr_assert_eq(reader.counters.cached_bytes, sizeof small);
    checkpoint_reader_close(&reader);
    checkpoint_reader_close(&reader);
    cr_assert_eq(closings, 1);
}

/* A device whose memory is the host's. */
typedef struct fake_device {
    char *buffers; /* by lane */
    size_t buffer_bytes;
    _Atomic size_t sent_bytes;
    unsigned endings;
    ckptd_code ending_code;
} fake_device;

static ckptd_code fake_begin(void *context, const ckptd_tensor *tensors, size_t count,
                             unsigned lanes, size_t buffer_bytes, ckptd_error *error)
{
    (void)tensors;
    (void)count;
    fake_device *self = context;
    self->buffer_bytes = buffer_bytes;
    self->buffers = malloc(lanes * buffer_bytes);
    return self->buffers != NULL ? CKPTD_OK : error_no_memory(error);
}

static ckptd_code fake_buffer(void *context, unsigned lane, size_t size_bytes, void **lent,
                              ckptd_error *error)
{
    const fake_device *self = context;
    if (size_bytes > self->buffer_bytes) {
        return error_set(error, CKPTD_ERR_CUDA, "that is more than a buffer holds");
    }
    *lent = self->buffers + lane * self->buffer_bytes;
    return CKPTD_OK;
}

static ckptd_code fake_send(void *context, unsigned lane, int device, void *target,
                            const void *from, size_t size_bytes, ckptd_error *error)
{
    (void)device;
    fake_device *self = context;
    const uintptr_t start = (uintptr_t)self->buffers + lane * self->buffer_bytes;
    if (!size_fits((uintptr_t)from - start, size_bytes, self->buffer_bytes)) {
        return error_set(error, CKPTD_ERR_CUDA, "that is not in the lane's buffer");
    }
    memcpy(target, from, size_bytes);
    self->sent_bytes += size_bytes;
    return CKPTD_OK;
}

static ckptd_code fake_end(void *context, ckptd_error *error)
{
    fake_device *self = context;
    free(self->buffers);
    self->endings++;
    if (self->ending_code != CKPTD_OK) {
        return error_set(error, self->ending_code, "the device is lost");
    }
    return CKPTD_OK;
}

static ckptd_code read_to_device(ckptd_tensor tensor, fake_device *device)
{
    tensor.memory = CKPTD_CUDA;
    return read_one(tensor, &(device_upload){fake_begin, fake_buffer, fake_send, fake_end, device});
}

Test(checkpoint_reader, reaches_a_device_only_through_the_upload)
{
    fake_device device = {0};
    MUST(read_to_device(large_at(restored), &device));
    cr_assert(memcmp(restored, large, sizeof large) == 0);
    cr_assert(device.sent_bytes == sizeof large && device.endings == 1);

    ckptd_tensor tensor = large_at(restored);
    tensor.memory = CKPTD_CUDA;
    MUST_FAIL(read_one(tensor, NULL), CKPTD_ERR_UNSUPPORTED, "'large' is on a device");
}

Test(checkpoint_reader, uploads_a_transposed_tensor_as_it_lies)
{
    fake_device device = {0};
    ckptd_tensor transposed = large_at(restored);
    transposed.axis_order = (uint32_t[]){1, 0};
    MUST(read_to_device(transposed, &device));
    size_t wrong = 0;
    for (size_t i = 0; i < ELEMENTS; i++) {
        wrong += restored[i % COLUMNS * ROWS + i / COLUMNS] != large[i];
    }
    cr_assert(wrong == 0 && device.sent_bytes == sizeof large && device.endings == 1);
}

Test(checkpoint_reader, a_failed_upload_outranks_damage)
{
    damage_pack();
    fake_device device = {0};
    MUST_FAIL(read_to_device(small_at(restored), &device), CKPTD_ERR_DAMAGED, "'small'");
    device.ending_code = CKPTD_ERR_CUDA;
    MUST_FAIL(read_to_device(small_at(restored), &device), CKPTD_ERR_CUDA, "the device is lost");
    cr_assert_eq(device.endings, 2);
}
