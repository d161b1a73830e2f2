#include "tests/fuzz/example.h"

#include <math.h>
#include <string.h>

#include "common/codec/chunk.h"
#include "common/format/index.h"
#include "common/format/names.h"
#include "common/format/side_file.h"
#include "common/interop/stock_frame.h"
#include "tests/fuzz/harness.h"

#define NUMBERS(...) ((const uint64_t[]){__VA_ARGS__})

static float values[64] = {1, -2, NAN};

static ckptd_tensor tensors[] = {
    {.name = "model/w",
     .dtype = CKPTD_FLOAT32,
     .ndim = 2,
     .shape = NUMBERS(8, 8),
     .size_bytes = 256,
     .axis_order = (const uint32_t[]){1, 0}},
    {.name = "tied", .alias_of = "model/w"},
    {.name = "scalar \"\xc3\xa9\"", .dtype = CKPTD_INT64, .size_bytes = 8},
    {.name = "empty", .dtype = CKPTD_BFLOAT16, .ndim = 2, .shape = NUMBERS(0, 5)},
    {.name = "box",
     .dtype = CKPTD_FLOAT16,
     .ndim = 2,
     .shape = NUMBERS(2, 3),
     .size_bytes = 12,
     .part = CKPTD_BOX,
     .part_offset = NUMBERS(0, 0),
     .part_extent = NUMBERS(2, 3)},
    {.name = "range",
     .dtype = CKPTD_BYTES,
     .ndim = 1,
     .shape = NUMBERS(7),
     .size_bytes = 7,
     .part = CKPTD_RANGE,
     .part_offset = NUMBERS(0),
     .part_extent = NUMBERS(7)},
};
static uint64_t offsets[] = {0, 256, 256, 320, 320, 384};

const table example_table = {.tensors = tensors, .offsets = offsets, .count = COUNT_OF(tensors)};
const ckptd_file example_file = {"config.json", "{}\n", 3};

static ckptd_tensor zip_tensors[] = {
    {.name = STOCK_FILE_PICKLE, .ndim = 1, .shape = NUMBERS(4), .size_bytes = 4},
    {.name = "w", .dtype = CKPTD_FLOAT32, .ndim = 2, .shape = NUMBERS(4, 8), .size_bytes = 128},
    {.name = "tied", .alias_of = "w"},
    {.name = "view",
     .dtype = CKPTD_FLOAT32,
     .ndim = 2,
     .shape = NUMBERS(3, 2),
     .alias_of = "w",
     .view = NUMBERS(5, 1, 8)},
};
static uint64_t zip_offsets[] = {0, 64, 192, 192};

const table example_zip_table = {
    .tensors = zip_tensors, .offsets = zip_offsets, .count = COUNT_OF(zip_tensors)};

buffer example_stock_file(ckptd_format format, uint64_t room_bytes, uint64_t *room_offset,
                          index_writer *index)
{
    const bool is_zip = format == CKPTD_TORCH_ZIP;
    stock_frame frame = {.format = format,
                         .tensors = zip_tensors + !is_zip,
                         .count = is_zip ? COUNT_OF(zip_tensors) : 2,
                         .index_bytes = room_bytes};
    buffer bytes = {0};
    MUST(stock_frame_measure(&frame, &harness_error));
    stock_frame_head(&frame, &bytes);
    for (const ckptd_tensor *each = frame.tensors; each < frame.tensors + frame.count; each++) {
        if (index != NULL) {
            index_add_tensor(index, each);
        }
        if (each->alias_of != NULL) {
            continue;
        }
        stock_frame_before(&frame, each, &bytes);
        const chunk_place place = {bytes.size, 0, (uint32_t)each->size_bytes,
                                   hash_bytes(values, each->size_bytes)};
        if (index != NULL) {
            index_add_chunk(index, &place, false);
        }
        buffer_append(&bytes, values, each->size_bytes);
        stock_frame_after(&frame, each, 0, &bytes);
    }
    stock_frame_tail(&frame, &bytes);
    *room_offset = frame.index_offset;
    stock_frame_free(&frame);
    REQUIRE(!bytes.failed);
    return bytes;
}

save_meta example_meta(bool full)
{
    static const ckptd_metric metrics[] = {{"loss", 0.25}, {"norm", INFINITY}};
    static const char *const labels[] = {"best", "last"};
    save_meta meta = {.epoch = 1,
                      .sequence = 1,
                      .writer = {"0123456789abcdef"},
                      .lineage = 1,
                      .step = 10,
                      .ranks = 1};
    if (full) {
        meta.retention = (retention_policy){
            .keep_last = 1, .keep_every = 20, .keep_best = 1, .best_metric = "loss"};
        meta.metrics = metrics;
        meta.metric_count = COUNT_OF(metrics);
        meta.labels = labels;
        meta.label_count = COUNT_OF(labels);
    }
    return meta;
}

static void add_tensors(index_writer *index)
{
    chunk_encoder *encoder = chunk_encoder_create();
    char pack[EXAMPLE_DATA_BYTES];
    size_t size = 0;
    for (size_t i = 0; i < COUNT_OF(tensors); i++) {
        index_add_tensor(index, &tensors[i]);
        if (tensors[i].size_bytes > 0) {
            const chunk_summary made = chunk_encode(encoder, CKPTD_CODEC_AUTO, tensors[i].dtype,
                                                    values, tensors[i].size_bytes, pack + size);
            index_add_chunk(index, &(chunk_place){size, 0, (uint32_t)made.stored_size, made.hash},
                            made.has_nan);
            size += made.stored_size;
        }
    }
    harness_write(name_pack(0, 0).text, pack, size);
    index_add_pack(index, 0, &(file_record){size, hash_bytes(pack, size)}, false);
    chunk_encoder_free(encoder);
}

void example_write_part(const save_meta *meta)
{
    index_writer index;
    file_record record;
    MUST(index_begin(&index, &harness_folder, 0, meta, "auto", &harness_error));
    MUST(folder_remove(&harness_folder, example_file.name, &harness_error));
    MUST(side_file_write(&harness_folder, &example_file, &record, &harness_error));
    index_add_file(&index, example_file.name, &record);
    add_tensors(&index);
    MUST(index_finish(&index, &harness_error));
    index_writer_free(&index);
}

static buffer print_meta(const save_meta *meta)
{
    buffer text = {0};
    json_out out = json_begin();
    meta_write(meta, &out, out.root);
    json_end(&out, &text);
    REQUIRE(!text.failed);
    return text;
}

void example_check_meta(const save_meta *meta)
{
    MUST(meta_check(meta, &harness_error));
    for (size_t i = 0; i < meta->label_count; i++) {
        REQUIRE(meta->labels[i][0] != '.' && strchr(meta->labels[i], '/') == NULL);
    }
    buffer first = print_meta(meta);
    cJSON *root = NULL;
    arena memory = {0};
    save_meta again;
    MUST(json_parse(first.data, first.size, CKPTD_ERR_DAMAGED, &root, &harness_error));
    MUST(meta_read(root, CKPTD_ERR_DAMAGED, &memory, &again, &harness_error));
    buffer second = print_meta(&again);
    REQUIRE(strcmp(first.data, second.data) == 0);
    for (size_t i = 0; i < meta->metric_count; i++) {
        const double value = meta->metrics[i].value;
        REQUIRE(isnan(value) ? isnan(again.metrics[i].value) : value == again.metrics[i].value);
    }
    buffer_free(&second);
    arena_free(&memory);
    cJSON_Delete(root);
    buffer_free(&first);
}
