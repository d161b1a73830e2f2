#include "tests/unit/daemon/support.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/slot_table.h"

#define EPOCH_PATH NAME_PENDING "/1"

enum { TABLE_OFFSET = 8 * MIB };

ckptd_error test_error;

static const token writer = {"0123456789abcdef"};
static const table no_tensors;
static char run_path[] = "/tmp/ckptd-unit-XXXXXX";

void run_ready(uv_loop_t *loop)
{
    for (int turn = 0; turn < 8; turn++) {
        uv_run(loop, UV_RUN_NOWAIT);
    }
}

bool fd_is_open(int fd)
{
    return fcntl(fd, F_GETFD) >= 0;
}

snapshot *example_snapshot(uint64_t size_bytes, pool *closer)
{
    const snapshot_slot slot = {.fd = memfd_create("slot", 0), .size_bytes = size_bytes};
    snapshot *created = snapshot_create(&slot, closer);
    cr_assert_not_null(created);
    return created;
}

void example_run_begin(void)
{
    cr_redirect_stderr();
    cr_assert_not_null(mkdtemp(run_path));
    cr_assert_eq(chdir(run_path), 0);
    cr_assert_eq(mkdir(NAME_PENDING, 0700), 0);
    cr_assert_eq(mkdir(EPOCH_PATH, 0700), 0);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status;
    (void)type;
    (void)place;
    return remove(path);
}

void example_run_end(void)
{
    cr_assert_eq(nftw(run_path, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}

void example_run_fence(void)
{
    cr_assert_eq(rmdir(EPOCH_PATH), 0);
}

size_t example_run_count(void)
{
    DIR *listing = opendir(run_path);
    cr_assert_not_null(listing);
    size_t count = 0;
    for (const struct dirent *each = readdir(listing); each != NULL; each = readdir(listing)) {
        uint64_t commit = 0;
        int64_t step = 0;
        count += name_parse_checkpoint(each->d_name, &commit, &step);
    }
    closedir(listing);
    return count;
}

request_message example_open(int fds[2])
{
    fds[0] = open(run_path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    fds[1] = memfd_create("lock", 0);
    return (request_message){REQUEST_OPEN, .open = {.path = run_path,
                                                    .directory = EXAMPLE_KEY,
                                                    .epoch = 1,
                                                    .writer = writer,
                                                    .ranks = 1,
                                                    .takes_slot = true}};
}

request_message example_save(uint64_t sequence)
{
    const save_meta meta = {.epoch = 1,
                            .sequence = sequence,
                            .writer = writer,
                            .lineage = 1,
                            .step = (int64_t)sequence * 10,
                            .ranks = 1};
    return (request_message){REQUEST_SAVE, .save = {.meta = meta,
                                                    .table_offset = TABLE_OFFSET,
                                                    .table_bytes = slot_table_size(&no_tensors)}};
}

int example_slot(void)
{
    slot_table_header header;
    slot_table_write(&no_tensors, &header);
    const int fd = memfd_create("slot", MFD_ALLOW_SEALING);
    cr_assert_eq(ftruncate(fd, EXAMPLE_SLOT_BYTES), 0);
    cr_assert_eq(pwrite(fd, &header, sizeof header, TABLE_OFFSET), (ssize_t)sizeof header);
    cr_assert_eq(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK), 0);
    return fd;
}

request_message example_removal(uint64_t sequence, uint64_t needs_from)
{
    return (request_message){
        REQUEST_REMOVE,
        .remove = {.sequence = sequence, .needs_from = needs_from, .lineage = 1, .step = 10}};
}

job *example_job(request_message asked)
{
    arena memory = {0};
    job *created = NULL;
    int fds[] = {asked.op == REQUEST_SAVE ? example_slot() : -1, -1, -1};
    MUST(job_create(&asked, &memory, fds, &created, &test_error));
    return created;
}
