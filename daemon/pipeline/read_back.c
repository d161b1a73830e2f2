#include "daemon/pipeline/read_back.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "common/format/required_file.h"
#include "common/store/posix.h"
#include "common/util/clock.h"

static_assert(CHUNK_BYTES % STORE_UNCACHED_ALIGNMENT == 0, "packs are read back by the chunk");

static int compare_verified(const void *left, const void *right)
{
    return memcmp(left, right, offsetof(verified_pack, checked_ms));
}

void read_back_sort(verified_packs *packs)
{
    if (packs->count > 1) {
        qsort(packs->items, packs->count, sizeof *packs->items, compare_verified);
    }
}

static const verified_pack *find_known(const verified_packs *known, const verified_pack *now)
{
    if (known->count == 0) {
        return NULL;
    }
    return bsearch(now, known->items, known->count, sizeof *now, compare_verified);
}

static uint64_t modified_ns(const struct stat *status)
{
    return (uint64_t)status->st_mtim.tv_sec * NS_PER_S + (uint64_t)status->st_mtim.tv_nsec;
}

static ckptd_code send_heartbeat(void *alive, const char *bytes, size_t size_bytes, uint64_t offset,
                                 ckptd_error *error)
{
    (void)bytes;
    (void)size_bytes;
    (void)offset;
    (void)error;
    heartbeat_send(alive);
    return CKPTD_OK;
}

static ckptd_code read_all(const read_back_input *input, const pack_source *source,
                           const file_record *record, ckptd_error *error)
{
    file_pass pass = {.read_bytes = CHUNK_BYTES,
                      .bypasses_cache = true,
                      .on_read = send_heartbeat,
                      .context = input->alive};
    TRY(encode_pool_borrow_buffer(input->encoders, &pass.buffer, error));
    const ckptd_code code =
        required_file_check(posix_store(source->home), source->name.text, record, &pass, error);
    encode_pool_give_back_buffer(input->encoders, pass.buffer);
    return code;
}

static bool is_stale(const read_back_input *input, const struct stat *status, bool is_first_use)
{
    return (is_first_use && status->st_mtim.tv_sec < input->job_began_s) || file_is_stale(status);
}

static void refresh_times(const pack_source *source, verified_pack *verified)
{
    file opened;
    uint64_t size_bytes = 0;
    struct stat status;
    ckptd_error ignored;
    if (file_open(source->home, source->name.text, &opened, &size_bytes, &ignored) != CKPTD_OK) {
        return;
    }
    file_touch(&opened);
    file_close(&opened);
    if (folder_stat(source->home, source->name.text, &status, &ignored) == CKPTD_OK &&
        status.st_ino == verified->inode) {
        verified->modified_ns = modified_ns(&status);
    }
}

ckptd_code read_back_pack(const read_back_input *input, const pack_source *source,
                          const file_record *record, verified_pack *verified, ckptd_error *error)
{
    struct stat status;
    const ckptd_code code = folder_stat(source->home, source->name.text, &status, error);
    if (code == CKPTD_ERR_NOT_FOUND) {
        return error_set(error, CKPTD_ERR_DAMAGED, "%s/%s is missing", source->home->path,
                         source->name.text);
    }
    TRY(code);
    const struct stat *model = input->model;
    if (status.st_mode != model->st_mode || status.st_uid != model->st_uid ||
        status.st_gid != model->st_gid) {
        return error_set(error, CKPTD_ERR_MISMATCH, "a link would have another mode or owner");
    }
    if (status.st_ino != source->inode) {
        return error_set(error, CKPTD_ERR_MISMATCH, "it has just been replaced");
    }
    *verified = (verified_pack){status.st_ino, modified_ns(&status), record->hash, clock_ms()};
    const verified_pack *known = find_known(input->known, verified);
    if (known != NULL && (uint64_t)status.st_size == record->size_bytes &&
        verified->checked_ms - known->checked_ms < input->encoders->link_check_ms) {
        *verified = *known;
    } else {
        TRY(read_all(input, source, record, error));
    }
    if (is_stale(input, &status, known == NULL)) {
        refresh_times(source, verified);
    }
    return CKPTD_OK;
}
