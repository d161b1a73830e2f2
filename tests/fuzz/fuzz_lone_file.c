/* The input is a lone file. If it starts as an index does, it is that instead: its checksum is made
 * right, and it is put into a real file of each format. The file is opened, read and verified. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/interop/stock_frame.h"
#include "common/reader/reader.h"
#include "tests/fuzz/example.h"
#include "tests/fuzz/harness.h"

#define NAME "lone"
#define INDEX_START "{\"save\""

enum { ROOM_BYTES = 3072, MAX_READ_BYTES = 65536 };

static void check_outcome(ckptd_code code)
{
    if (code != CKPTD_OK) {
        harness_check_refusal(code);
    }
}

/* The memory has exactly the tensor's size, so that a write past its end is seen. */
static void read_entry(ckptd_reader *reader, const ckptd_entry *entry)
{
    const ckptd_entry *stored =
        entry->view_of != NULL ? reader_find(reader, entry->view_of) : entry;
    REQUIRE(stored != NULL && stored->view_of == NULL && stored->dtype == entry->dtype);
    if (size_max(entry->size_bytes, stored->size_bytes) > MAX_READ_BYTES) {
        return;
    }
    const ckptd_tensor target = {.name = entry->name,
                                 .dtype = entry->dtype,
                                 .ndim = entry->ndim,
                                 .shape = entry->shape,
                                 .data = malloc(entry->size_bytes),
                                 .size_bytes = entry->size_bytes};
    check_outcome(reader_read(reader, &target, 1, NULL, &harness_error));
    free(target.data);
}

static bool read_file(const void *data, size_t size)
{
    char path[PATH_MAX + sizeof "/" NAME];
    snprintf(path, sizeof path, "%s/" NAME, harness_folder.path);
    harness_write(NAME, data, size);
    ckptd_reader *reader = NULL;
    ckptd_code code =
        reader_open(path, &(ckptd_read_options){.threads = 1}, &reader, &harness_error);
    if (code == CKPTD_OK) {
        for (size_t i = 0; i < reader_count(reader); i++) {
            read_entry(reader, reader_entry(reader, i));
        }
        code = reader_verify(reader, &harness_error);
    }
    check_outcome(code);
    reader_close(reader);
    return code == CKPTD_OK;
}

/* Empty if the index does not fit. */
static buffer make_file(ckptd_format format, const char *index)
{
    buffer encoded = {0};
    buffer whole = {0};
    stock_frame_encode_index(format, index, &encoded);
    if (encoded.size <= ROOM_BYTES) {
        uint64_t room_offset = 0;
        whole = example_stock_file(format, ROOM_BYTES, &room_offset, NULL);
        memcpy(whole.data + room_offset, encoded.data, encoded.size);
    }
    buffer_free(&encoded);
    return whole;
}

bool target_run(const uint8_t *data, size_t size)
{
    if (size < strlen(INDEX_START) || memcmp(data, INDEX_START, strlen(INDEX_START)) != 0) {
        return read_file(data, size);
    }
    char *fixed = harness_fix_checksum(data, size);
    char *index = strndup(fixed, size);
    bool is_accepted = false;
    for (ckptd_format format = CKPTD_SAFETENSORS; format <= CKPTD_TORCH_ZIP; format++) {
        buffer whole = make_file(format, index);
        is_accepted |= whole.size > 0 && read_file(whole.data, whole.size);
        buffer_free(&whole);
    }
    free(index);
    free(fixed);
    return is_accepted;
}

static void seed_with(ckptd_format format)
{
    const save_meta meta = example_meta(false);
    index_writer index;
    uint64_t room_offset = 0;
    MUST(index_begin(&index, NULL, 0, &meta, "none", &harness_error));
    buffer bytes = example_stock_file(format, ROOM_BYTES, &room_offset, &index);
    index_add_stock_file(&index,
                         &(pack_line){.record = {bytes.size, hash_bytes(bytes.data, bytes.size)},
                                      .path = LONE_FILE_CONTENTS,
                                      .format = format});
    MUST(index_finish(&index, &harness_error));
    harness_seed(index.text.data, index.text.size);
    buffer_free(&bytes);
    bytes = make_file(format, index.text.data);
    harness_seed(bytes.data, bytes.size);
    buffer_free(&bytes);
    index_writer_free(&index);
}

void target_prepare(void)
{
    seed_with(CKPTD_SAFETENSORS);
    seed_with(CKPTD_TORCH_ZIP);
}
