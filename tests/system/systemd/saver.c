/* A trainer that does as it is told. `saver RUN_DIR` reads lines: a step to save, or "wait". It
 * prints a line after each, and closes the run at the end of its input. */
#include <ckptd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { COUNT = 1 << 21 };

static uint32_t values[COUNT];

static ckptd_code save(ckptd *run, int64_t step, ckptd_error *error)
{
    static const uint64_t shape[] = {COUNT};
    for (uint32_t i = 0; i < COUNT; i++) {
        values[i] = (i + (uint32_t)step) * 2654435761U;
    }
    ckptd_tensor tensor = CKPTD_TENSOR_INIT;
    tensor.name = "values";
    tensor.dtype = CKPTD_UINT32;
    tensor.ndim = 1;
    tensor.shape = shape;
    tensor.data = values;
    tensor.size_bytes = sizeof values;
    return ckptd_save(run, step, &tensor, 1, NULL, NULL, error);
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fputs("Usage: saver RUN_DIR\n", stderr);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    ckptd *run = NULL;
    ckptd_error error;
    ckptd_code code = ckptd_open(argv[1], NULL, &run, &error);
    for (char line[32]; code == CKPTD_OK && fgets(line, sizeof line, stdin) != NULL;) {
        code = strcmp(line, "wait\n") == 0 ? ckptd_wait(run, CKPTD_ALL_SAVES, &error)
                                           : save(run, strtoll(line, NULL, 10), &error);
        if (code == CKPTD_OK) {
            printf("done %s", line);
        }
    }
    if (code != CKPTD_OK || ckptd_close(run, &error) != CKPTD_OK) {
        fprintf(stderr, "saver: %s\n", error.message);
        return 1;
    }
    return 0;
}
