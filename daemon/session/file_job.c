/* A lone file is written and synced in a scratch folder beside its place, and renamed from there.
 * So its path leads to the old file or the new, whole, whatever dies when. The next file in that
 * folder clears away what a dead daemon left. A second path gets a copy in the same way.
 *
 * A capture's file is written as a draft in the capture's folder, and takes the place of the empty
 * one that the client made. Its record comes last, so a record proves that the file was written. */
#include "daemon/session/file_job.h"

#include <stdio.h>
#include <string.h>

#include "common/fs/tree_copy.h"
#include "common/interop/lone_file.h"
#include "common/repo/scratch.h"
#include "daemon/pipeline/capture_records.h"

#define NAME_DRAFT "draft"

static ckptd_code write_draft(job *work, const stock_writer_input *input, const folder *parent,
                              const char *name, index_writer *index, ckptd_error *error)
{
    file draft;
    TRY(file_create(parent, name, true, &draft, error));
    ckptd_code code = stock_writer_write(input, &draft, index, error);
    if (code == CKPTD_OK) {
        work->result.commit.totals = index->totals;
        code = file_close_written(&draft, error);
    }
    file_close(&draft);
    return code;
}

/* A file that is replaced passes its permissions on. */
static ckptd_code begin_scratch(const folder *parent, const char *name, mode_t mode, scratch *made,
                                ckptd_error *error)
{
    TRY(scratch_begin(parent, made, error));
    struct stat status;
    ckptd_error ignored;
    if (folder_stat(parent, name, &status, &ignored) == CKPTD_OK && S_ISREG(status.st_mode)) {
        mode = status.st_mode;
    }
    made->opened.mode = mode & 0666;
    return CKPTD_OK;
}

static ckptd_code publish(const scratch *made, const char *name, ckptd_error *error)
{
    TRY(folder_rename(made->parent, name_in(made->name.text, NAME_DRAFT).text, name, error));
    return folder_sync(made->parent, error);
}

static void on_copying(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
    (void)done_bytes;
    (void)total_bytes;
    atomic_fetch_add(&((job *)context)->progress.heartbeats, 1);
}

/* The copy is made from the draft, since another job may replace the file itself at any time. */
static ckptd_code copy_draft(job *work, const scratch *original, const folder *parent,
                             scratch *copy, ckptd_error *error)
{
    const file_request *asked = &work->request.save.file;
    const ckptd_hooks hooks = {.progress = on_copying, .user = work};
    TRY(begin_scratch(parent, asked->second_name, (mode_t)asked->mode, copy, error));
    return tree_copy_file(&original->opened, NAME_DRAFT, &copy->opened, &hooks, error);
}

static ckptd_code write_lone(job *work, stock_writer_input *input, const folder *parent,
                             const folder *second_parent, index_writer *index, ckptd_error *error)
{
    const file_request *asked = &work->request.save.file;
    input->line.path = LONE_FILE_CONTENTS;
    /* Both come first, since a sweep would take this job's own folder if its lock had failed. */
    ckptd_error ignored;
    scratch_sweep(parent, &ignored);
    if (asked->second_name != NULL) {
        scratch_sweep(second_parent, &ignored);
    }
    scratch made;
    ckptd_code code = begin_scratch(parent, asked->path, (mode_t)asked->mode, &made, error);
    if (code == CKPTD_OK) {
        code = write_draft(work, input, &made.opened, NAME_DRAFT, index, error);
    }
    if (code != CKPTD_OK || asked->second_name == NULL) {
        code = code == CKPTD_OK ? publish(&made, asked->path, error) : code;
        scratch_end(&made);
        return code;
    }
    /* The first path does not depend on there being room for the second. */
    scratch copy;
    ckptd_error copying;
    copying.code = copy_draft(work, &made, second_parent, &copy, &copying);
    code = publish(&made, asked->path, error);
    if (code == CKPTD_OK &&
        (copying.code != CKPTD_OK || publish(&copy, asked->second_name, &copying) != CKPTD_OK)) {
        *error = copying;
        code = error_prefix(error, "it is durable, but was not copied to '%s'", asked->second_name);
    }
    scratch_end(&copy);
    scratch_end(&made);
    return code;
}

static ckptd_code write_captured(job *work, stock_writer_input *input, folder *capture,
                                 uint32_t rank, index_writer *index, ckptd_error *error)
{
    const file_request *asked = &work->request.save.file;
    input->line.path = asked->path;
    input->line.key = asked->key;
    struct stat status;
    TRY(folder_stat(capture, "", &status, error));
    capture->mode = status.st_mode & 0777; /* the client made it, so that shows its umask */
    const short_name record = capture_record_name(rank, asked->number);
    /* A daemon that died may have got as far as the record, or even the commit. */
    const ckptd_code indexing = folder_stat(capture, name_index(rank).text, &status, error);
    if (indexing != CKPTD_ERR_NOT_FOUND) {
        return indexing;
    }
    if (capture_record_read(capture, record.text, &(index_entry_handlers){0}, NULL, error) ==
        CKPTD_OK) {
        return CKPTD_OK;
    }
    TRY(folder_remove(capture, record.text, error));

    short_name draft;
    snprintf(draft.text, sizeof draft.text, FILE_DRAFT_PREFIX "%s", token_make().text);
    if (write_draft(work, input, capture, draft.text, index, error) != CKPTD_OK ||
        folder_rename(capture, draft.text, asked->path, error) != CKPTD_OK ||
        capture_record_write(capture, record.text, &index->text, error) != CKPTD_OK) {
        ckptd_error ignored;
        folder_remove(capture, draft.text, &ignored);
        folder_remove(capture, record.text, &ignored);
        return error_code(error);
    }
    return CKPTD_OK;
}

/* The job keeps the descriptor. */
static folder borrow_folder(int fd, const char *path, size_t length)
{
    folder borrowed = {.fd = fd, .mode = 0700};
    snprintf(borrowed.path, sizeof borrowed.path, "%.*s", (int)length, path);
    return borrowed;
}

ckptd_code file_job_run(job *work, stock_writer_input *input, const char *run_path, uint32_t rank,
                        ckptd_error *error)
{
    const save_request *save = &work->request.save;
    const int *fds = work->request.folder_fds;
    input->line = (pack_line){.format = save->file.format};
    work->result.commit.name = name_entry(save->file.path);
    index_writer index = {.draft = FILE_CLOSED};
    ckptd_code code = CKPTD_OK;
    if (save->meta.is_capture) {
        folder capture = borrow_folder(fds[0], run_path, strlen(run_path));
        code = write_captured(work, input, &capture, rank, &index, error);
    } else {
        const char *shown = save->file.shown;
        const char *slash = strrchr(shown, '/');
        const folder parent =
            borrow_folder(fds[0], shown, slash != NULL ? (size_t)(slash - shown) : 0);
        const folder second_parent = {.fd = fds[1], .mode = 0700, .path = "its second folder"};
        code = write_lone(work, input, &parent, &second_parent, &index, error);
    }
    index_writer_free(&index);
    return code;
}
