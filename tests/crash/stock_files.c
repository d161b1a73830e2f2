#include "tests/crash/stock_files.h"

#include <stdio.h>
#include <string.h>

#include "common/fs/file.h"
#include "common/util/size.h"
#include "tests/crash/job.h"
#include "tests/crash/sandbox.h"

/* A capture's safetensors file has so many of the tensors, and its zip has the others. */
enum { MODEL_TENSORS = 3 };

const char *const stock_files_paths[LONE_COUNT] = {
    [LONE_ZIP] = SANDBOX_DISK "/last.pt",
    [LONE_SAFETENSORS] = SANDBOX_DISK "/model.safetensors",
    [LONE_BESIDE] = SANDBOX_DISK "/best.safetensors",
    [LONE_ELSEWHERE] = SANDBOX_DISK "/" STOCK_FILES_OTHER_FOLDER "/last.pt"};

/* Saves the tensors of `expected` from `first` up to `end`. */
static ckptd_code save_file(ckptd *handle, ckptd_stock_file *target, size_t first, size_t end,
                            ckptd_ticket *ticket, ckptd_error *error)
{
    static const uint64_t pickle_shape[] = {SIDE_BYTES};
    ckptd_tensor entries[1 + TENSORS] = {{.struct_size = sizeof(ckptd_tensor),
                                          .name = "%zip/data.pkl",
                                          .ndim = 1,
                                          .shape = pickle_shape,
                                          .data = expected.side,
                                          .size_bytes = SIDE_BYTES}};
    const bool is_zip = strstr(target->path, ".pt") != NULL;
    memcpy(entries + is_zip, expected.tensors + first, (end - first) * sizeof *entries);
    target->struct_size = sizeof *target;
    target->format = is_zip ? CKPTD_TORCH_ZIP : CKPTD_SAFETENSORS;
    return ckptd_save_file(handle, target, entries, is_zip + end - first, ticket, error);
}

ckptd_code stock_files_save(ckptd *handle, int64_t step, lone_path first, lone_path second,
                            ckptd_ticket *ticket, ckptd_error *error)
{
    state_make(&expected, step, (uint64_t)step);
    shared->promised.steps[step] =
        (promise){.tried = control_now(), .flags = 1U << first | 1U << second};
    ckptd_stock_file target = {.path = stock_files_paths[first],
                               .second_path =
                                   second != LONE_COUNT ? stock_files_paths[second] : NULL,
                               .step = step};
    return save_file(handle, &target, 0, TENSORS, ticket, error);
}

/* As a framework would, it syncs nothing. */
static ckptd_code write_plain(const folder *staging, const char *path, ckptd_error *error)
{
    return file_put(staging, path, expected.side, SIDE_BYTES, false, error);
}

static ckptd_code fill(ckptd *handle, const folder *staging, unsigned flags, ckptd_error *error)
{
    if ((flags & JOB_RANK_1) == 0) {
        TRY(save_file(handle, &(ckptd_stock_file){.path = "model.safetensors"}, 0, MODEL_TENSORS,
                      NULL, error));
        TRY(write_plain(staging, JOB_SIDE_NAME, error));
    }
    if ((flags & JOB_RANK_0) != 0) {
        return CKPTD_OK;
    }
    folder extra;
    TRY(folder_make_in(staging, "extra", &extra, NULL, error));
    folder_close(&extra);
    TRY(write_plain(staging, STOCK_FILES_NOTES, error));
    return save_file(handle, &(ckptd_stock_file){.path = "extra/optimizer.pt"}, MODEL_TENSORS,
                     TENSORS, NULL, error);
}

ckptd_code stock_files_capture(ckptd *handle, int64_t step, unsigned flags,
                               const ckptd_save_options *options, ckptd_ticket *ticket,
                               ckptd_error *error)
{
    const char *path = NULL;
    *ticket = 0;
    TRY(ckptd_capture_begin(handle, step, &path, error));
    folder staging = FOLDER_CLOSED;
    ckptd_code code = folder_open(path, &staging, error);
    if (code == CKPTD_OK) {
        code = fill(handle, &staging, flags, error);
    }
    folder_close(&staging);
    /* Another rank that fails the save takes the folder away, and the end then gives its cause. */
    const bool has_gone = code == CKPTD_ERR_NOT_FOUND && (flags & (JOB_RANK_0 | JOB_RANK_1)) != 0;
    if (code != CKPTD_OK && !has_gone) {
        ckptd_capture_abandon(handle, error->message);
        return code;
    }
    return ckptd_capture_end(handle, options, ticket, error);
}

void stock_files_name_as_captured(state *wanted)
{
    static char names[TENSORS][64];
    for (size_t i = 0; i < TENSORS; i++) {
        snprintf(names[i], sizeof names[i], "%s/%s",
                 i < MODEL_TENSORS ? "model" : "extra/optimizer", wanted->tensors[i].name);
        wanted->tensors[i].name = names[i];
    }
}
