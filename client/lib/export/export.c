/* An export opens the checkpoint, chooses the model and its weights, and checks that the folder has
 * room for their names. It writes all files in a hidden folder, and then moves them up. A failure
 * before that leaves the folder as it was; output.h has the order of the moves. */
#include "client/lib/export/export.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "client/lib/export/attachments.h"
#include "client/lib/export/model_files.h"
#include "client/lib/export/ranks.h"
#include "client/lib/export/shards.h"
#include "common/reader/reader.h"
#include "common/tensor/convert.h"
#include "common/util/hooks.h"
#include "common/util/size.h"

#define USUAL_SHARD_BYTES (5 * GIB)

typedef struct export_job {
    ckptd_export_options options;
    ckptd_reader *reader;
    models found;
    choice chosen;
    weights gathered;
    weights attached;
    model_files files;
    tensor_writer *writer;
    output out;
} export_job;

static void say_nothing(void *user, const char *message)
{
    (void)user;
    (void)message;
}

/* A reader would pass over a damaged checkpoint, but whoever exports is about to ship the result,
 * and should not get older weights for the price of a warning. */
static ckptd_code open_reader(export_job *self, const char *path, ckptd_error *error)
{
    const ckptd_hooks *hooks = &self->options.hooks;
    ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
    options.hooks = (ckptd_hooks){say_nothing, hooks->interrupted, NULL, hooks->user};
    options.step = self->options.step;
    options.has_step = self->options.has_step;
    TRY(reader_open(path, &options, &self->reader, error));
    if (self->reader->damaged_count > 0) {
        *error = self->reader->newest_damage;
        return error_suffix(error, ". To export an older checkpoint, give its step, such as %lld",
                            (long long)self->reader->info.step);
    }
    checkpoint_reader_warn_of_edits(&self->reader->current, hooks);
    return CKPTD_OK;
}

static void warn_of_nan(const export_job *self)
{
    for (size_t i = 0; i < self->gathered.list.count; i++) {
        const weight *item = &self->gathered.list.items[i];
        if (item->entry->has_nan != 0) {
            hooks_warn(&self->options.hooks, "%s was saved with NaN, first in '%s'",
                       self->reader->info.path, item->name);
            return;
        }
    }
}

static ckptd_code write_all(export_job *self, const char *out_directory, ckptd_error *error)
{
    const ckptd_export_options *options = &self->options;
    TRY(ranks_check(self->reader, self->chosen.key, &options->hooks, error));
    TRY(weights_gather(self->reader, &self->chosen, options, &self->gathered, error));
    warn_of_nan(self);
    TRY(model_files_announce(self->reader, &self->chosen, &self->files, &self->out, error));
    if (self->chosen.owns_files) {
        TRY(attachments_announce(self->reader, &self->attached, &self->out, error));
    }
    self->writer = tensor_writer_create(self->reader, &options->hooks,
                                        self->gathered.size_bytes + self->attached.size_bytes);
    if (self->writer == NULL) {
        return error_no_memory(error);
    }
    self->out.force = options->force != 0;
    TRY(output_open(&self->out, out_directory, &self->reader->checkpoint, error));
    TRY(model_files_write(self->reader, &self->files, options, &self->out, error));
    TRY(attachments_write(&self->attached, self->writer, &self->out, error));
    TRY(shards_write(&self->gathered,
                     options->max_shard_bytes != 0 ? options->max_shard_bytes : USUAL_SHARD_BYTES,
                     self->writer, &self->out, error));
    TRY(hooks_check(&options->hooks, error));
    return output_publish(&self->out, error);
}

ckptd_code export_check(const char *out_directory, const ckptd_export_options *options,
                        ckptd_error *error)
{
    const ckptd_dtype dtype = options->dtype;
    if (dtype != 0 && !convert_is_float(dtype)) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "an export's dtype is float16, bfloat16, float32 or float64, not %s",
                         ckptd_dtype_name(dtype) != NULL ? ckptd_dtype_name(dtype) : "that number");
    }
    if (out_directory != NULL && fnmatch("*.safetensors", out_directory, 0) == 0) {
        return error_set(error, CKPTD_ERR_INVALID,
                         "%s is the name of a file, and an export is a folder: name the folder in "
                         "which model.safetensors is to be written",
                         out_directory);
    }
    return CKPTD_OK;
}

static ckptd_code run(export_job *self, const char *path, const char *out_directory,
                      ckptd_error *error)
{
    TRY(open_reader(self, path, error));
    TRY(models_find(self->reader, &self->found, error));
    TRY(models_choose(&self->found, self->reader, self->options.key, &self->chosen, error));
    if (write_all(self, out_directory, error) != CKPTD_OK) {
        return error_prefix(error, "exporting '%.200s'", self->chosen.key);
    }
    return CKPTD_OK;
}

ckptd_code export_run(const char *path, const char *out_directory,
                      const ckptd_export_options *options, ckptd_error *error)
{
    export_job self = {.options = *options, .out = OUTPUT_CLOSED};
    const ckptd_code code = run(&self, path, out_directory, error);
    output_close(&self.out);
    tensor_writer_free(self.writer);
    weights_free(&self.gathered);
    weights_free(&self.attached);
    free(self.files.items);
    models_free(&self.found);
    reader_close(self.reader);
    return code;
}
