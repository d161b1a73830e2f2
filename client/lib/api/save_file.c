/* ckptd_save_file. A lone file goes to the daemon with its folder's descriptor, so that a path that
 * cannot be written fails in the call. A capture's file first gets a placeholder of its full size,
 * so that the framework which is saving finds it there. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/base/abi.h"
#include "client/lib/session/save_call.h"
#include "common/format/signature.h"
#include "common/format/stock_file.h"
#include "common/interop/stock_frame.h"
#include "common/util/machine.h"
#include "common/util/text.h"

typedef struct file_call {
    save_call call;
    ckptd_stock_file target;
    buffer metadata;
    ckptd_file metadata_file;
    uint64_t size_bytes; /* of the file, without an index */
    bool has_placeholder;
} file_call;

/* As safetensors itself orders them, which leaves every tensor aligned. */
static int compare_for_safetensors(const void *left, const void *right)
{
    const ckptd_tensor *a = left;
    const ckptd_tensor *b = right;
    if (ckptd_dtype_size(a->dtype) != ckptd_dtype_size(b->dtype)) {
        return COMPARE(ckptd_dtype_size(b->dtype), ckptd_dtype_size(a->dtype));
    }
    return strcmp(a->name != NULL ? a->name : "", b->name != NULL ? b->name : "");
}

static ckptd_code make_layout(file_call *self, const ckptd_tensor *given, size_t count,
                              ckptd_error *error)
{
    ckptd_tensor *tensors = NULL;
    TRY(abi_import_tensors(given, count, true, &tensors, error));
    for (size_t i = 0; i < count; i++) {
        tensors[i].struct_size = sizeof *tensors;
    }
    if (self->target.format == CKPTD_SAFETENSORS) {
        qsort(tensors, count, sizeof *tensors, compare_for_safetensors);
    }
    const ckptd_code code = layout_make(tensors, count, true, 1, &self->call.layout, error);
    free(tensors);
    return code;
}

static ckptd_code encode_metadata(file_call *self, ckptd_error *error)
{
    const ckptd_stock_file *target = &self->target;
    if (target->metadata_count > 0 &&
        (target->metadata == NULL || target->format != CKPTD_SAFETENSORS)) {
        return error_set(error, CKPTD_ERR_INVALID, "the metadata is NULL, or not of safetensors");
    }
    for (size_t i = 0; i < 2 * target->metadata_count; i++) {
        const char *text = target->metadata[i];
        if (text == NULL || !text_is_utf8(text, strlen(text))) {
            return error_set(error, CKPTD_ERR_INVALID, "pair %zu of the metadata is not UTF-8",
                             i / 2);
        }
    }
    buffer *text = &self->metadata;
    for (const char *const *pair = target->metadata;
         pair != NULL && pair < target->metadata + 2 * target->metadata_count; pair += 2) {
        if (strcmp(pair[0], STOCK_FRAME_INDEX_KEY) != 0) { /* it was copied from an older file */
            buffer_append_text(text, text->size > 0 ? "," : "");
            json_quote(text, pair[0]);
            buffer_append_text(text, ":");
            json_quote(text, pair[1]);
        }
    }
    if (text->failed) {
        return error_no_memory(error);
    }
    self->metadata_file = (ckptd_file){"metadata", text->data, text->size};
    return layout_add_files(&self->call.layout, &self->metadata_file, 1, error);
}

static ckptd_code measure(file_call *self, ckptd_error *error)
{
    const table *listed = &self->call.layout.table;
    stock_frame frame = {.format = (ckptd_format)self->target.format,
                         .tensors = listed->tensors,
                         .count = listed->count,
                         .metadata = self->metadata.data,
                         .metadata_bytes = self->metadata.size};
    TRY(stock_file_check_tensors(frame.format, frame.tensors, frame.count, error));
    TRY(stock_frame_measure(&frame, error));
    self->size_bytes = frame.size_bytes;
    return CKPTD_OK;
}

/* Opens the folder of a lone file's path, and gives the file's name in it. */
static ckptd_code open_parent(const char *path, int *fd, const char **name, ckptd_error *error)
{
    const char *slash = strrchr(path, '/');
    *name = slash != NULL ? slash + 1 : path;
    if (strlen(path) >= PATH_MAX || !store_key_is_path(*name) ||
        !text_is_utf8(*name, strlen(*name))) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "'%.300s' does not end in a file's name, in UTF-8 and of at most %d bytes",
                         path, NAME_MAX);
    }
    char parent_path[PATH_MAX] = ".";
    if (slash != NULL) {
        snprintf(parent_path, sizeof parent_path, "%.*s", (int)(*name - path), path);
    }
    folder parent;
    TRY(folder_open(parent_path, &parent, error));
    *fd = parent.fd;
    struct stat status;
    if (folder_stat(&parent, *name, &status, error) == CKPTD_OK && !S_ISREG(status.st_mode) &&
        !S_ISLNK(status.st_mode)) {
        return error_set(error, CKPTD_ERR_INVALID, "%s is there, and is not a regular file", path);
    }
    return CKPTD_OK;
}

static ckptd_code place_alone(file_call *self, ckptd_error *error)
{
    const ckptd_stock_file *target = &self->target;
    file_request *asked = &self->call.request.save.file;
    int *fds = self->call.save->folder_fds;
    TRY(open_parent(target->path, &fds[0], &asked->path, error));
    if (target->second_path != NULL) {
        TRY(open_parent(target->second_path, &fds[1], &asked->second_name, error));
    }
    asked->shown = target->path;
    asked->mode = 0666 & ~machine_umask();
    return CKPTD_OK;
}

/* A file that is there already stays until the daemon replaces it. */
static ckptd_code make_placeholder(file_call *self, const folder *staging, ckptd_error *error)
{
    struct stat status;
    if (folder_stat(staging, self->target.path, &status, error) == CKPTD_OK) {
        return S_ISDIR(status.st_mode) ? error_errno(error, EISDIR, "creating it") : CKPTD_OK;
    }
    file created;
    TRY(file_create(staging, self->target.path, false, &created, error));
    self->has_placeholder = true;
    const ckptd_code code = file_truncate(&created, self->size_bytes, error);
    file_close(&created);
    return code;
}

static ckptd_code place_in_capture(file_call *self, ckptd_error *error)
{
    const ckptd_stock_file *target = &self->target;
    const open_capture *capture = &self->call.handle->capture;
    save_request *asked = &self->call.request.save;
    if (target->second_path != NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "only a lone file can have a second_path");
    }
    TRY(stock_file_check_path(target->path, error));
    if (target->key != NULL) {
        TRY(stock_file_check_key(target->key, error));
    }
    asked->meta.repeat = capture->repeat;
    asked->file.path = target->path;
    asked->file.key = target->key;
    asked->file.number = capture->file_count;
    self->call.save->is_captured_file = true;
    /* A slot that must be made anew is made for all of the capture so far. */
    self->call.wanted.size_bytes += capture->slot_bytes;
    folder staging;
    TRY(folder_reopen(&capture->staging, &staging, error));
    self->call.save->folder_fds[0] = staging.fd;
    return make_placeholder(self, &capture->staging, error);
}

static ckptd_code describe(file_call *self, const ckptd_tensor *tensors, size_t count,
                           ckptd_error *error)
{
    save_call *call = &self->call;
    ckptd *handle = call->handle;
    const bool is_captured = call->request.save.meta.is_capture;
    if (!is_captured && !handle->run.only_files) {
        return error_set(error, CKPTD_ERR_INVALID, "a run takes files only during a capture");
    }
    if (stock_file_format_name(self->target.format) == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "its format is no ckptd_format");
    }
    call->request.save.file.format = (ckptd_format)self->target.format;
    TRY(save_call_take_options(call, &(ckptd_save_options){.began_ns = self->target.began_ns},
                               error));
    TRY(make_layout(self, tensors, count, error));
    TRY(encode_metadata(self, error));
    TRY(layout_check(&call->layout, 0, &handle->devices, error));
    TRY(measure(self, error));
    call->wanted = layout_slot_request(&call->layout, 0, MESSAGE_USUAL_SLOTS);
    call->save = pending_save_create(INTENT_WRITE);
    if (call->save == NULL || (call->save->file_path = strdup(self->target.path)) == NULL) {
        return error_no_memory(error);
    }
    return is_captured ? place_in_capture(self, error) : place_alone(self, error);
}

static ckptd_code save_captured(file_call *self, const ckptd_tensor *tensors, size_t count,
                                ckptd_error *error)
{
    save_call *call = &self->call;
    open_capture *capture = &call->handle->capture;
    call->request.save.meta.is_capture = true;
    call->request.save.meta.step = capture->step;
    const ckptd_code described = describe(self, tensors, count, error);
    const table *listed = &call->layout.table;
    const uint64_t signature =
        described == CKPTD_OK ? signature_of_tensors(listed->tensors, listed->count) : 0;
    const ckptd_code code = save_call_finish(call, described, error);
    if (call->ticket != 0) {
        if (capture->first_sequence == 0) {
            capture->first_sequence = call->ticket;
        }
        capture->file_count++;
        capture->slot_bytes = call->wanted.size_bytes + LAYOUT_ALIGNMENT;
        capture->signature += signature;
    } else if (self->has_placeholder) {
        ckptd_error ignored;
        capture->file_count += folder_remove(&capture->staging, self->target.path, &ignored) !=
                               CKPTD_OK; /* the commit then misses its record */
    }
    return code;
}

ckptd_code ckptd_save_file(ckptd *handle, const ckptd_stock_file *target,
                           const ckptd_tensor *tensors, size_t count, ckptd_ticket *ticket,
                           ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    file_call self = {0};
    TRY(save_call_begin(&self.call, handle, REQUEST_FILE, 0, ticket, error));
    TRY(abi_import(&self.target, sizeof self.target, target, "ckptd_stock_file", error));
    if (self.target.path == NULL) {
        return error_set(error, CKPTD_ERR_INVALID, "the file or its path is NULL");
    }
    self.call.subject = self.target.path;
    self.call.request.save.meta.step = self.target.step;
    const ckptd_code code =
        handle->capture.staging.fd >= 0
            ? save_captured(&self, tensors, count, error)
            : save_call_finish(&self.call, describe(&self, tensors, count, error), error);
    buffer_free(&self.metadata);
    return code;
}
