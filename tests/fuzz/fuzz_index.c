/* The input is an index, with its checksum made right, beside a real pack, side file and stock
 * file. It is read as a restore reads it, and as a commit does. */
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "common/codec/chunk.h"
#include "common/format/checkpoint_index.h"
#include "common/format/manifest.h"
#include "common/format/names.h"
#include "common/store/posix.h"
#include "tests/fuzz/example.h"
#include "tests/fuzz/harness.h"

int __real_sys_openat(int folder_fd, const char *name, int flags, mode_t mode);
int __wrap_sys_openat(int folder_fd, const char *name, int flags, mode_t mode);

static bool reading;

int __wrap_sys_openat(int folder_fd, const char *name, int flags, mode_t mode)
{
    if (reading) {
        REQUIRE(folder_fd == harness_folder.fd && name[0] != '/' && fnmatch("../*", name, 0) != 0 &&
                fnmatch("*/../*", name, 0) != 0);
        REQUIRE((flags & O_NOFOLLOW) != 0 && (flags & (O_ACCMODE | O_CREAT)) == O_RDONLY);
    }
    return __real_sys_openat(folder_fd, name, flags, mode);
}

static void check_part(const checkpoint_index *loaded, const stored_part *part)
{
    const uint64_t count = size_div_up(part->size_bytes, CHUNK_BYTES);
    REQUIRE(size_fits(part->first_chunk, count, loaded->chunks.count));
    for (uint64_t i = 0; i < count; i++) {
        const chunk_place *chunk = &loaded->chunks.items[part->first_chunk + i];
        const uint64_t raw_bytes = size_min(part->size_bytes - i * CHUNK_BYTES, CHUNK_BYTES);
        REQUIRE(chunk->stored_bytes > 0 && chunk->stored_bytes <= raw_bytes + CHUNK_OVERHEAD_BYTES);
    }
}

static void check_view(const stored_tensor *view, const stored_tensor *storage)
{
    const ckptd_entry *entry = &view->entry;
    REQUIRE(storage != NULL && storage->view == NULL && storage->entry.dtype == entry->dtype);
    double last = (double)view->view[0];
    for (uint32_t i = 0; i < entry->ndim; i++) {
        last += ((double)entry->shape[i] - 1) * (double)view->view[1 + i];
    }
    REQUIRE(entry->size_bytes == 0 ||
            last * (double)ckptd_dtype_size(entry->dtype) < (double)storage->entry.size_bytes);
}

static void check_tensor(const checkpoint_index *loaded, const stored_tensor *tensor)
{
    const ckptd_entry *entry = &tensor->entry;
    REQUIRE(checkpoint_index_find(loaded, entry->name) == tensor && entry->ndim <= CKPTD_MAX_DIMS);
    double size = (double)ckptd_dtype_size(entry->dtype);
    REQUIRE(size > 0);
    for (uint32_t i = 0; i < entry->ndim; i++) {
        size = entry->shape[i] == 0 ? 0 : size * (double)entry->shape[i];
    }
    REQUIRE(size == (double)entry->size_bytes);
    if (entry->view_of != NULL) {
        check_view(tensor, checkpoint_index_find(loaded, entry->view_of));
        return;
    }
    uint64_t parts_bytes = 0;
    for (size_t at = tensor->last_part; at > 0; at = loaded->parts.items[at - 1].previous) {
        REQUIRE(at <= loaded->parts.count);
        check_part(loaded, &loaded->parts.items[at - 1]);
        parts_bytes += loaded->parts.items[at - 1].size_bytes;
    }
    REQUIRE(parts_bytes == entry->size_bytes);
}

static uint64_t size_on_disk(const char *name)
{
    struct stat status;
    MUST(folder_stat(&harness_folder, name, &status, &harness_error));
    return (uint64_t)status.st_size;
}

static void check_contents(const checkpoint_index *loaded)
{
    for (size_t i = 0; i < loaded->tensors.count; i++) {
        check_tensor(loaded, &loaded->tensors.items[i]);
    }
    for (size_t pack = 0; pack < loaded->packs.count; pack++) {
        uint64_t end = 0;
        for (size_t i = 0; i < loaded->chunks.count; i++) {
            const chunk_place *chunk = &loaded->chunks.items[i];
            REQUIRE(chunk->pack < loaded->packs.count);
            if (chunk->pack == pack) {
                REQUIRE(chunk->offset >= end);
                end = chunk->offset + chunk->stored_bytes;
            }
        }
        REQUIRE(end <= size_on_disk(loaded->packs.items[pack].name));
    }
    for (size_t i = 0; i < loaded->files.count; i++) {
        const ckptd_file *side = &loaded->files.items[i].entry;
        REQUIRE(strcmp(side->name, example_file.name) == 0);
        REQUIRE(side->size_bytes == example_file.size_bytes);
    }
}

static bool load(const file_record *record)
{
    checkpoint_index loaded;
    harness_mark_heap();
    ckptd_code code =
        checkpoint_index_load(posix_store(&harness_folder), record, 1, 0, &loaded, &harness_error);
    code = code == CKPTD_OK
               ? checkpoint_index_check_packs(posix_store(&harness_folder), &loaded, &harness_error)
               : code;
    REQUIRE(harness_heap_peak_bytes() <= harness_json_allowance(record->size_bytes));
    if (code == CKPTD_OK) {
        check_contents(&loaded);
    } else {
        harness_check_refusal(code);
        REQUIRE(code == CKPTD_ERR_DAMAGED || code == CKPTD_ERR_UNSUPPORTED);
    }
    checkpoint_index_free(&loaded);
    return code == CKPTD_OK;
}

static bool gather(const file_record *record)
{
    manifest gathered;
    harness_mark_heap();
    const ckptd_code code =
        manifest_gather(posix_store(&harness_folder), &gathered, &harness_error);
    REQUIRE(harness_heap_peak_bytes() <=
            harness_json_allowance(record->size_bytes) + CKPTD_MAX_RANKS * sizeof *record);
    if (code != CKPTD_OK) {
        harness_check_refusal(code);
        return false;
    }
    example_check_meta(&gathered.meta);
    REQUIRE(gathered.meta.ranks == 1 && hash_equal(gathered.indexes[0].hash, record->hash));
    manifest_free(&gathered);
    return true;
}

bool target_run(const uint8_t *data, size_t size)
{
    char *fixed = harness_fix_checksum(data, size);
    const file_record record = {size, hash_bytes(fixed, size)};
    harness_write(name_index(0).text, fixed, size);
    free(fixed);
    reading = true;
    const bool loaded = load(&record);
    const bool gathered = gather(&record);
    reading = false;
    return loaded && gathered;
}

static void seed_capture(void)
{
    static const char path[] = "more/state.pt";
    save_meta meta = example_meta(false);
    meta.is_capture = true;
    index_writer index;
    uint64_t room_offset = 0;
    MUST(index_begin(&index, NULL, 0, &meta, "none", &harness_error));
    buffer bytes = example_stock_file(CKPTD_TORCH_ZIP, 0, &room_offset, &index);
    REQUIRE(mkdirat(harness_folder.fd, "more", 0700) == 0);
    harness_write(path, bytes.data, bytes.size);
    const file_record record = {bytes.size, hash_bytes(bytes.data, bytes.size)};
    index_add_stock_file(&index, &(pack_line){0, record, path, CKPTD_TORCH_ZIP, "state", ""});
    MUST(index_finish(&index, &harness_error));
    harness_seed(index.text.data, index.text.size);
    index_writer_free(&index);
    buffer_free(&bytes);
}

void target_prepare(void)
{
    seed_capture();
    for (int full = 0; full < 2; full++) {
        const save_meta meta = example_meta(full);
        example_write_part(&meta);
        buffer text = harness_read(name_index(0).text);
        harness_seed(text.data, text.size);
        buffer_free(&text);
    }
}
