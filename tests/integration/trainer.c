/* A job in a process of its own: `trainer RUN STEP close|die` saves one step, and then closes the
 * run or is killed. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/state.h"

int main(int argc, char **argv)
{
    if (argc != 4) {
        return 2;
    }
    const int64_t step = strtoll(argv[2], NULL, 10);
    test_state state = state_small();
    state_fill(&state, step);
    ckptd *handle = NULL;
    ckptd_error error;
    ckptd_code code = ckptd_open(argv[1], NULL, &handle, &error);
    if (code == CKPTD_OK) {
        code = ckptd_save(handle, step, state.items, state.count, NULL, NULL, &error);
    }
    if (code == CKPTD_OK && strcmp(argv[3], "die") == 0) {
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
