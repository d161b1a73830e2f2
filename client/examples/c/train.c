/* Checkpointing a training loop in C.
 *
 *     train RUN_DIR WEIGHTS_FILE [KILL_STEP]
 *
 * It resumes from RUN_DIR if anything was saved there, trains, and writes the final weights to
 * WEIGHTS_FILE. With KILL_STEP it sends itself SIGKILL straight after that step's save. */
#include <ckptd.h>
#include <inttypes.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "network.h"

enum { LAST_STEP = 60, SAVE_EVERY = 10, TENSOR_COUNT = 3 * NETWORK_LAYERS + 1 };

static ckptd_error error;

static void check(ckptd_code code)
{
    if (code != CKPTD_OK) {
        fprintf(stderr, "train: %s\n", error.message);
        exit(1);
    }
}

static ckptd_tensor matrix(const char *name, const uint64_t *shape, float *data)
{
    ckptd_tensor tensor = CKPTD_TENSOR_INIT;
    tensor.name = name;
    tensor.dtype = CKPTD_FLOAT32;
    tensor.ndim = 2;
    tensor.shape = shape;
    tensor.data = data;
    tensor.size_bytes = shape[0] * shape[1] * sizeof *data;
    return tensor;
}

/* Names everything that the next step depends on. One table serves to save and to restore. */
static void describe(network *net, ckptd_tensor *tensors)
{
    static const char *const names[NETWORK_LAYERS][3] = {
        {"model/input", "adam/input/first_moment", "adam/input/second_moment"},
        {"model/hidden", "adam/hidden/first_moment", "adam/hidden/second_moment"},
        {"model/output", "adam/output/first_moment", "adam/output/second_moment"},
    };
    for (size_t l = 0; l < NETWORK_LAYERS; l++) {
        const layer *current = &net->layers[l];
        *tensors++ = matrix(names[l][0], current->shape, current->weight);
        *tensors++ = matrix(names[l][1], current->shape, current->first_moment);
        *tensors++ = matrix(names[l][2], current->shape, current->second_moment);
    }
    *tensors = CKPTD_TENSOR_INIT;
    tensors->name = "random_state";
    tensors->dtype = CKPTD_UINT64;
    tensors->data = &net->random_state;
    tensors->size_bytes = sizeof net->random_state;
}

/* Returns the last step that was done: 0 for a new run. */
static int64_t resume(ckptd *run, const ckptd_tensor *tensors)
{
    int64_t step = 0;
    const ckptd_code code = ckptd_restore(run, tensors, TENSOR_COUNT, NULL, &step, &error);
    if (code == CKPTD_ERR_EMPTY) {
        return 0;
    }
    check(code);
    printf("resumed from step %" PRId64 "\n", step);
    return step;
}

/* Returns once the tensors are copied. The daemon compresses and writes them while we train. */
static void save(ckptd *run, const ckptd_tensor *tensors, int64_t step, float loss)
{
    const ckptd_metric metric = {"loss", loss};
    ckptd_save_options options = CKPTD_SAVE_OPTIONS_INIT;
    options.metrics = &metric;
    options.metric_count = 1;
    check(ckptd_save(run, step, tensors, TENSOR_COUNT, &options, NULL, &error));
}

static ckptd_stats stats_of(ckptd *run)
{
    ckptd_stats stats = CKPTD_STATS_INIT;
    ckptd_get_stats(run, &stats);
    return stats;
}

static void train(ckptd *run, network *net, int64_t kill_step)
{
    ckptd_tensor tensors[TENSOR_COUNT];
    describe(net, tensors);
    const int64_t done = resume(run, tensors);
    /* Optional: it makes the first save as quick as the later ones. */
    check(ckptd_prepare(run, tensors, TENSOR_COUNT, 0, &error));

    for (int64_t step = done + 1; step <= LAST_STEP; step++) {
        const float loss = network_step(net, step);
        if (step % SAVE_EVERY != 0) {
            continue;
        }
        save(run, tensors, step, loss);
        if (step == kill_step) {
            raise(SIGKILL);
        }
        printf("step %2" PRId64 "   loss %.4f   saved with a stall of %.1f ms\n", step, loss,
               (double)stats_of(run).last_stall_ns / 1e6);
    }

    check(ckptd_wait(run, CKPTD_ALL_SAVES, &error));
    const ckptd_stats stats = stats_of(run);
    if (stats.saves_durable > 0) {
        printf("durable: %.1f MiB of state, stored in %.1f MiB\n",
               (double)stats.last_raw_bytes / 0x1p20, (double)stats.last_stored_bytes / 0x1p20);
    }
}

static bool write_weights(const network *net, const char *path)
{
    FILE *file = fopen(path, "wb");
    if (file == NULL) {
        return false;
    }
    bool written = true;
    for (size_t l = 0; l < NETWORK_LAYERS && written; l++) {
        const size_t count = net->layers[l].shape[0] * net->layers[l].shape[1];
        written = fwrite(net->layers[l].weight, sizeof(float), count, file) == count;
    }
    return fclose(file) == 0 && written;
}

int main(int argc, char **argv)
{
    char *rest = "";
    const int64_t kill_step = argc == 4 ? strtoll(argv[3], &rest, 10) : -1;
    if (argc < 3 || argc > 4 || *rest != '\0') {
        fputs("Usage: train RUN_DIR WEIGHTS_FILE [KILL_STEP]\n", stderr);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0); /* SIGKILL flushes nothing */

    network net;
    network_init(&net);

    ckptd *run = NULL;
    ckptd_options options = CKPTD_OPTIONS_INIT;
    options.keep_last = 4;
    check(ckptd_open(argv[1], &options, &run, &error));
    train(run, &net, kill_step);
    check(ckptd_close(run, &error));

    const bool written = write_weights(&net, argv[2]);
    if (!written) {
        perror(argv[2]);
    }
    network_free(&net);
    return written ? 0 : 1;
}
