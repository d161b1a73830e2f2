/* The ckptd_reader functions: each checks its arguments, and calls common/reader. */
#include "common/reader/reader.h"
#include "client/lib/api/open_handles.h"
#include "client/lib/base/abi.h"
#include "client/lib/cuda/upload.h"
#include "client/lib/internal/internal.h"
#include "proto/message.h"

#include <stdlib.h>

static bool is_loaded(const ckptd_reader *reader)
{
    return reader != NULL && reader->loaded;
}

static ckptd_code check_loaded(const ckptd_reader *reader, ckptd_error *error)
{
    if (!is_loaded(reader)) {
        return error_set(error, CKPTD_ERR_CLOSED, "the reader has no checkpoint");
    }
    return CKPTD_OK;
}

ckptd_code ckptd_reader_open(const char *path, const ckptd_read_options *options,
                             ckptd_reader **reader, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    ckptd_read_options chosen;
    TRY(abi_import(&chosen, sizeof chosen, options, "ckptd_read_options", error));
    if (chosen.timeout_ms == 0) {
        chosen.timeout_ms = MESSAGE_USUAL_TIMEOUT_MS;
    }
    if (path != NULL) {
        TRY(open_handles_await_saves(path, &chosen.hooks, error));
    }
    return reader_open(path, &chosen, reader, error);
}

void ckptd_reader_close(ckptd_reader *reader)
{
    reader_close(reader);
}

const ckptd_info *ckptd_reader_info(const ckptd_reader *reader)
{
    return is_loaded(reader) ? &reader->info : NULL;
}

bool reader_passed_over_damage(const ckptd_reader *reader)
{
    return reader->damaged_count > 0;
}

ckptd_format reader_lone_format(const ckptd_reader *reader)
{
    return reader->file != NULL ? reader->file->mark.format : CKPTD_NO_FORMAT;
}

bool reader_is_users_tensor(const ckptd_reader *reader, const ckptd_entry *entry)
{
    return entry->dtype != CKPTD_BYTES && !reader_is_named_by_views(reader, entry);
}

bool reader_describe_file(const ckptd_reader *reader, size_t index, captured_file *found)
{
    const stored_pack *listed = reader_captured_file(reader, index);
    if (listed != NULL) {
        *found =
            (captured_file){listed->name, listed->record.size_bytes, listed->format, listed->key};
    }
    return listed != NULL;
}

size_t ckptd_reader_count(const ckptd_reader *reader)
{
    return is_loaded(reader) ? reader_count(reader) : 0;
}

const ckptd_entry *ckptd_reader_entry(const ckptd_reader *reader, size_t index)
{
    return is_loaded(reader) ? reader_entry(reader, index) : NULL;
}

const ckptd_entry *ckptd_reader_find(const ckptd_reader *reader, const char *name)
{
    return is_loaded(reader) && name != NULL ? reader_find(reader, name) : NULL;
}

const ckptd_file *ckptd_reader_file(const ckptd_reader *reader, size_t index)
{
    return is_loaded(reader) ? reader_file(reader, index) : NULL;
}

/* The context of a device_upload that goes through CUDA. */
typedef struct cuda_target {
    uint64_t timeout_ms;
    cuda_upload *upload;
} cuda_target;

static ckptd_code begin_upload(void *context, const ckptd_tensor *tensors, size_t count,
                               unsigned lanes, size_t buffer_bytes, ckptd_error *error)
{
    cuda_target *self = context;
    return cuda_upload_begin(tensors, count, lanes, buffer_bytes, self->timeout_ms, &self->upload,
                             error);
}

static ckptd_code take_buffer(void *context, unsigned lane, size_t size_bytes, void **pinned,
                              ckptd_error *error)
{
    const cuda_target *self = context;
    return cuda_upload_buffer(self->upload, lane, size_bytes, pinned, error);
}

static ckptd_code send_buffer(void *context, unsigned lane, int device, void *target,
                              const void *from, size_t size_bytes, ckptd_error *error)
{
    const cuda_target *self = context;
    return cuda_upload_send(self->upload, lane, device, target, from, size_bytes, error);
}

static ckptd_code end_upload(void *context, ckptd_error *error)
{
    const cuda_target *self = context;
    return cuda_upload_end(self->upload, error);
}

ckptd_code ckptd_reader_read(ckptd_reader *reader, const ckptd_tensor *tensors, size_t count,
                             ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(check_loaded(reader, error));
    ckptd_tensor *ours = NULL;
    TRY(abi_import_tensors(tensors, count, false, &ours, error));
    cuda_target cuda = {.timeout_ms = reader->options.timeout_ms};
    const device_upload upload = {begin_upload, take_buffer, send_buffer, end_upload, &cuda};
    const ckptd_code code = reader_read(reader, ours, count, &upload, error);
    free(ours);
    return code;
}

ckptd_code ckptd_reader_read_file(ckptd_reader *reader, const char *name, void *data,
                                  ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(check_loaded(reader, error));
    return reader_read_file(reader, name != NULL ? name : "", data, error);
}

ckptd_code ckptd_reader_verify(ckptd_reader *reader, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    TRY(check_loaded(reader, error));
    return reader_verify(reader, error);
}

ckptd_code ckptd_reader_fall_back(ckptd_reader *reader, ckptd_error *error)
{
    if (error == NULL) {
        return CKPTD_ERR_INVALID;
    }
    TRY(check_loaded(reader, error));
    return reader_fall_back(reader, error);
}
