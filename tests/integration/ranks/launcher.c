/* A job of two processes: `launcher STEP FATES`. Rank r talks to the daemon on "node<r>", saves the
 * usual parts to "run", and meets its letter of FATES: c closes, d dies once it has saved, and x
 * dies before that. Rank 0 passes the epoch over a pipe. */
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util/error.h"
#include "tests/integration/ranks/parts.h"

enum { RANKS = 2 };

static ckptd_code join(uint32_t rank, int pipe_end, ckptd **handle, ckptd_error *error)
{
    char here[PATH_MAX / 2];
    char socket_path[PATH_MAX];
    ckptd_options options = CKPTD_OPTIONS_INIT;
    options.socket_path = socket_path;
    options.rank = rank;
    options.world_size = RANKS;
    if (getcwd(here, sizeof here) == NULL ||
        (rank > 0 && read(pipe_end, &options.epoch, sizeof options.epoch) <= 0)) {
        return error_set(error, CKPTD_ERR_IO, "no epoch came");
    }
    snprintf(socket_path, sizeof socket_path, "%s/node%u", here, rank);
    TRY(ckptd_open("run", &options, handle, error));
    const uint64_t epoch = ckptd_epoch(*handle);
    return rank > 0 || write(pipe_end, &epoch, sizeof epoch) > 0
               ? CKPTD_OK
               : error_set(error, CKPTD_ERR_IO, "the epoch could not be sent");
}

static int train(uint32_t rank, int pipe_end, int64_t step, char fate)
{
    test_state state = parts_usual(rank, RANKS);
    parts_fill(&state, step, rank);
    ckptd *handle = NULL;
    ckptd_error error;
    ckptd_code code = join(rank, pipe_end, &handle, &error);
    if (code == CKPTD_OK && fate != 'x') {
        code = ckptd_save(handle, step, state.items, state.count, NULL, NULL, &error);
    }
    if (code == CKPTD_OK && fate != 'c') {
        raise(SIGKILL);
    }
    const ckptd_code closed = ckptd_close(handle, code == CKPTD_OK ? &error : NULL);
    state_free(&state);
    if (code != CKPTD_OK || closed != CKPTD_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    return 0;
}

int main(int argc, char **argv)
{
    int ends[2];
    if (argc != 3 || strlen(argv[2]) != RANKS || pipe(ends) != 0) {
        return 2;
    }
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        if (fork() == 0) {
            close(ends[rank]);
            return train(rank, ends[1 - rank], strtoll(argv[1], NULL, 10), argv[2][rank]);
        }
    }
    close(ends[0]);
    close(ends[1]);
    int failed = 0;
    for (int status = 0; wait(&status) > 0;) {
        failed |= status != 0 && !(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    }
    return failed;
}
