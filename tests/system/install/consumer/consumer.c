/* Saves and restores a tensor in the run that it is given. This is both C and C++. */
#include <ckptd.h>

#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
    float weights[3] = {1, 2, 3};
    const uint64_t shape[1] = {3};
    ckptd_tensor tensor = CKPTD_TENSOR_INIT;
    tensor.name = "weights";
    tensor.dtype = CKPTD_FLOAT32;
    tensor.ndim = 1;
    tensor.shape = shape;
    tensor.data = weights;
    tensor.size_bytes = sizeof weights;

    ckptd *handle = NULL;
    ckptd_error error;
    int64_t step = 0;
    if (argc != 2) {
        return 2;
    }
    ckptd_code code = ckptd_open(argv[1], NULL, &handle, &error);
    if (code == CKPTD_OK) {
        code = ckptd_save(handle, 7, &tensor, 1, NULL, NULL, &error);
    }
    memset(weights, 0, sizeof weights);
    if (code == CKPTD_OK) {
        code = ckptd_restore(handle, &tensor, 1, NULL, &step, &error);
    }
    if (code != CKPTD_OK || ckptd_close(handle, &error) != CKPTD_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    printf("step %d: %g %g %g\n", (int)step, weights[0], weights[1], weights[2]);
    return 0;
}
