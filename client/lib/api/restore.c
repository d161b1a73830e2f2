/* Restoring through a handle: the reader, plus what the next saves need to know. */
#include "client/lib/api/resume.h"
#include "client/lib/api/slot_source.h"
#include "client/lib/base/abi.h"
#include "common/reader/reader.h"

static void use_slot(void *context, const resume_slot *inherited)
{
    ckptd_reader *reader = context;
    reader->current.cache = slot_source_open(inherited->fd, inherited->size_bytes,
                                             inherited->table_offset, inherited->table_bytes);
}

ckptd_code ckptd_restore_begin(ckptd *handle, const ckptd_read_options *options,
                               ckptd_reader **reader, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    resume_source from;
    TRY(resume_begin(handle, options, &from, error));
    TRY(reader_open_run(from.run, &from.options, from.is_one_of_many, reader, error));
    resume_lend_slot(handle, (*reader)->info.step, use_slot, *reader);
    return CKPTD_OK;
}

void ckptd_restore_end(ckptd *handle, const ckptd_reader *reader)
{
    if (reader == NULL || !reader->loaded) {
        return;
    }
    /* What is not a member has its lineage in another run, so it starts one here. So does a member
     * that has a rival, which must not be pruned. */
    const bool joins = reader->info.membership == CKPTD_MEMBER &&
                       !catalog_has_rival(&reader->from.list, reader->item);
    resume_result result = {.lineage = joins ? reader->info.lineage : reader->from.list.next_commit,
                            .memory_bytes = atomic_load(&reader->current.counters.cached_bytes)};
    if (reader->damaged_count > 0 || reader->options.before_commit != 0) {
        result.damaged_from = reader->info.commit + 1;
        result.damaged_to = reader->from.list.next_commit - 1;
    }
    resume_end(handle, &result);
}

ckptd_code ckptd_restore(ckptd *handle, const ckptd_tensor *tensors, size_t count,
                         const ckptd_read_options *options, int64_t *step, ckptd_error *error)
{
    ERROR_OR_SPARE(error);
    ckptd_reader *reader = NULL;
    TRY(ckptd_restore_begin(handle, options, &reader, error));
    ckptd_code code = CKPTD_OK;
    while (code == CKPTD_OK && ckptd_reader_read(reader, tensors, count, error) != CKPTD_OK) {
        code = ckptd_reader_fall_back(reader, error);
    }
    if (code == CKPTD_OK) {
        ckptd_restore_end(handle, reader);
        if (step != NULL) {
            *step = reader->info.step;
        }
    } else if (reader->wrote_targets) {
        error_format_suffix(error, ". The tensors are partly overwritten: do not train on them");
    }
    ckptd_reader_close(reader);
    return code;
}
