/* A job in a process of its own. `trainer RUN WORD...` opens the run and goes through the words:
 *
 *     7            save step 7                m7    save it in memory only
 *     large, bulk  add that tensor            wait  wait until all is durable
 *     scribble     flip a bit in every slot   stay  print "staying", and sleep until killed
 *     die          be killed                  close nothing, since the run is closed at the end
 *     defer        defer the last tensor      transposed  add that tensor
 */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/c/state.h"

static ckptd_code save(ckptd *handle, const test_state *state, const char *word, ckptd_error *error)
{
    ckptd_save_options options = CKPTD_SAVE_OPTIONS_INIT;
    options.memory_only = word[0] == 'm';
    const int64_t step = strtoll(word + options.memory_only, NULL, 10);
    state_fill(state, step);
    return ckptd_save(handle, step, state->items, state->count, &options, NULL, error);
}

static void scribble(void)
{
    for (int fd = 0; fd < 256; fd++) {
        unsigned char byte = 0;
        if (fcntl(fd, F_GET_SEALS) > F_SEAL_SEAL && pread(fd, &byte, 1, 1000) == 1) {
            byte ^= 1;
            if (pwrite(fd, &byte, 1, 1000) != 1) {
                abort();
            }
        }
    }
}

static ckptd_code obey(ckptd *handle, test_state *state, const char *word, ckptd_error *error)
{
    if (strcmp(word, "large") == 0) {
        state_add_large(state);
    } else if (strcmp(word, "bulk") == 0) {
        state_add_bulk(state);
    } else if (strcmp(word, "transposed") == 0) {
        state_add_transposed(state);
    } else if (strcmp(word, "defer") == 0) {
        state->items[state->count - 1].flags = CKPTD_DEFERRED;
    } else if (strcmp(word, "wait") == 0) {
        return ckptd_wait(handle, CKPTD_ALL_SAVES, error);
    } else if (strcmp(word, "scribble") == 0) {
        scribble();
    } else if (strcmp(word, "stay") == 0) {
        fputs("staying\n", stderr);
        sleep(300);
    } else if (strcmp(word, "die") == 0) {
        raise(SIGKILL);
    } else if (strcmp(word, "close") != 0) {
        return save(handle, state, word, error);
    }
    return CKPTD_OK;
}

int main(int argc, char **argv)
{
    if (argc < 3) {
        return 2;
    }
    test_state state = state_small();
    ckptd *handle = NULL;
    ckptd_error error;
    ckptd_code code = ckptd_open(argv[1], NULL, &handle, &error);
    for (int i = 2; code == CKPTD_OK && i < argc; i++) {
        code = obey(handle, &state, argv[i], &error);
    }
    const ckptd_code closed = ckptd_close(handle, code == CKPTD_OK ? &error : NULL);
    state_free(&state);
    if (code != CKPTD_OK || closed != CKPTD_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    return 0;
}
