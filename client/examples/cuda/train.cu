/* Fits a linear model on the GPU with momentum, and checkpoints it without stopping the host.
 *
 *   train_cuda RUN_DIRECTORY
 *
 * Kill it at any point and start it again: it resumes, and ends with the same weights. */
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>

#include <ckptd.h>

enum { FEATURES = 256, BATCH = 256, STEPS = 2000, SAVE_EVERY = 200 };

static ckptd_error error;

static void check(ckptd_code code)
{
    if (code != CKPTD_OK) {
        fprintf(stderr, "ckptd: %s\n", error.message);
        exit(1);
    }
}

static void check(cudaError_t status)
{
    if (status != cudaSuccess) {
        fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(status));
        exit(1);
    }
}

/* A number in [-1, 1) that depends only on its arguments, so a resumed run sees the same data. */
__host__ __device__ static float sample(unsigned row, unsigned feature)
{
    unsigned bits = row * FEATURES + feature;
    bits = (bits ^ (bits >> 16)) * 0x7feb352dU;
    bits = (bits ^ (bits >> 15)) * 0x846ca68bU;
    return (float)((bits ^ (bits >> 16)) >> 8) / (1 << 23) - 1;
}

/* Row 0 holds the true weights, and step 1 starts after it. One block runs the step: first a
 * thread per row of the batch, then a thread per weight. */
__global__ static void train_step(float *weights, float *velocity, unsigned step)
{
    static_assert(FEATURES == BATCH, "a thread serves one row and one weight");
    __shared__ float residuals[BATCH];
    const unsigned own = threadIdx.x;
    const unsigned first_row = step * BATCH;

    float residual = 0;
    for (unsigned feature = 0; feature < FEATURES; feature++) {
        residual += (weights[feature] - sample(0, feature)) * sample(first_row + own, feature);
    }
    residuals[own] = residual;
    __syncthreads();

    float gradient = 0;
    for (unsigned row = 0; row < BATCH; row++) {
        gradient += residuals[row] * sample(first_row + row, own) / BATCH;
    }
    velocity[own] = 0.9F * velocity[own] + gradient;
    weights[own] -= 0.001F * velocity[own];
}

static ckptd_tensor make_tensor(const char *name, int device, cudaStream_t stream)
{
    static const uint64_t shape[] = {FEATURES};
    ckptd_tensor tensor = CKPTD_TENSOR_INIT;
    tensor.name = name;
    tensor.dtype = CKPTD_FLOAT32;
    tensor.ndim = 1;
    tensor.shape = shape;
    tensor.size_bytes = FEATURES * sizeof(float);
    tensor.memory = CKPTD_CUDA;
    tensor.device = device;
    tensor.stream = stream;
    check(cudaMalloc(&tensor.data, tensor.size_bytes));
    check(cudaMemsetAsync(tensor.data, 0, tensor.size_bytes, stream));
    return tensor;
}

static void report(const float *weights, cudaStream_t stream)
{
    float learnt[FEATURES];
    check(cudaMemcpyAsync(learnt, weights, sizeof learnt, cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    double squares = 0;
    for (unsigned feature = 0; feature < FEATURES; feature++) {
        const double miss = learnt[feature] - sample(0, feature);
        squares += miss * miss;
    }
    printf("step %d: mean squared error of the weights %.17g\n", STEPS, squares / FEATURES);
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s RUN_DIRECTORY\n", argv[0]);
        return 2;
    }
    const int device = 0;
    cudaStream_t stream;
    check(cudaSetDevice(device));
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    const ckptd_tensor state[] = {make_tensor("model/weights", device, stream),
                                  make_tensor("optimizer/velocity", device, stream)};
    const size_t count = sizeof state / sizeof state[0];
    float *weights = (float *)state[0].data;
    float *velocity = (float *)state[1].data;

    ckptd *run;
    ckptd_options options = CKPTD_OPTIONS_INIT;
    options.keep_last = 2;
    check(ckptd_open(argv[1], &options, &run, &error));

    int64_t last = 0;
    const ckptd_code restored = ckptd_restore(run, state, count, NULL, &last, &error);
    if (restored == CKPTD_ERR_EMPTY) {
        last = 0;
    } else {
        check(restored);
        printf("resumed after step %lld\n", (long long)last);
    }
    check(ckptd_prepare(run, state, count, 0, &error));

    for (int64_t step = last + 1; step <= STEPS; step++) {
        train_step<<<1, BATCH, 0, stream>>>(weights, velocity, (unsigned)step);
        check(cudaGetLastError());
        if (step % SAVE_EVERY == 0) {
            /* No synchronisation: the copy follows this step's kernel, and the next waits for it.
             */
            check(ckptd_save(run, step, state, count, NULL, NULL, &error));
        }
    }
    report(weights, stream);

    /* Closing waits for the copies, so the memory is freed after it. */
    check(ckptd_close(run, &error));
    check(cudaFree(weights));
    check(cudaFree(velocity));
    check(cudaStreamDestroy(stream));
    return 0;
}
