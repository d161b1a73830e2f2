/* ckptd_save. */
#include "client/lib/base/abi.h"
#include "client/lib/session/save_call.h"
#include "common/format/signature.h"
#include "common/tensor/tensor.h"

static ckptd_code make_layout(save_call *self, const ckptd_tensor *tensors, size_t count,
                              const ckptd_save_options *options, ckptd_error *error)
{
    ckptd *handle = self->handle;
    save_layout *layout = &self->layout;
    TRY(layout_make(tensors, count, self->supplier == NULL, handle->config.ranks, layout, error));
    layout->supplier = self->supplier;
    for (size_t i = 0; i < count; i++) {
        if (tensor_is_view(&layout->table.tensors[i])) {
            return error_set(error, CKPTD_ERR_INVALID, "'%s' is a view, which only a zip can hold",
                             layout->table.tensors[i].name);
        }
    }
    if (handle->config.rank == 0) {
        TRY(layout_add_files(layout, options->files, options->file_count, error));
    }
    return layout_check(layout, 0, &handle->devices, error);
}

static ckptd_code describe(save_call *self, const ckptd_tensor *tensors, size_t count,
                           const ckptd_save_options *given, ckptd_error *error)
{
    ckptd *handle = self->handle;
    save_meta *meta = &self->request.save.meta;
    TRY(handle_check_run(handle, error));
    if (handle->capture.staging.fd >= 0) {
        return error_set(error, CKPTD_ERR_INVALID, "a capture is open, and must end first");
    }
    /* A call counts even if it is refused here, since other ranks may have accepted theirs: the
     * next one, of a state that may have changed, must not be joined with those. */
    if (meta->ranks > 1) {
        TRY(save_history_count_call(&handle->history, meta->step, &meta->repeat, error));
    }
    TRY(save_call_fence_previous(self, error));
    ckptd_save_options options;
    TRY(abi_import(&options, sizeof options, given, "ckptd_save_options", error));
    TRY(save_call_take_options(self, &options, error));
    const bool memory_only = options.memory_only != 0;
    if (memory_only && options.label_count > 0) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "a save that stays in memory cannot have labels");
    }
    if (memory_only && meta->ranks > 1) {
        return error_set(error, CKPTD_ERR_INVALID, "keeping a save in memory is for one rank only");
    }
    TRY(make_layout(self, tensors, count, &options, error));

    /* The signature matters only until the job has a lineage. */
    const table *listed = &self->layout.table;
    meta->lineage = save_history_lineage_for(
        &handle->history, &handle->run.epoch.head, meta->step,
        handle->history.lineage == 0 ? signature_of_tensors(listed->tensors, listed->count) : 0);
    self->wanted = layout_slot_request(&self->layout, 0,
                                       memory_only ? MESSAGE_MAX_SLOTS : MESSAGE_USUAL_SLOTS);
    self->save = pending_save_create(memory_only ? INTENT_KEEP : INTENT_WRITE);
    return self->save != NULL ? CKPTD_OK : error_no_memory(error);
}

ckptd_code save_supplied(ckptd *handle, int64_t step, const ckptd_tensor *tensors, size_t count,
                         const ckptd_save_options *options, const save_supplier *supplier,
                         ckptd_ticket *ticket, ckptd_error *error)
{
    save_call self;
    TRY(save_call_begin(&self, handle, REQUEST_SAVE, step, ticket, error));
    self.supplier = supplier;
    return save_call_finish(&self, describe(&self, tensors, count, options, error), error);
}

ckptd_code ckptd_save(ckptd *handle, int64_t step, const ckptd_tensor *tensors, size_t count,
                      const ckptd_save_options *options, ckptd_ticket *ticket, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    return save_supplied(handle, step, tensors, count, options, NULL, ticket, error);
}
