#include "tests/integration/cuda/trainer.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "common/util/size.h"

void trainer_init(void)
{
    cr_assert_eq(setenv("CKPTD_CUDART", SIM_PATH, 1), 0);
}

static unsigned char pattern_byte(size_t offset, unsigned seed)
{
    return (unsigned char)((((uint32_t)offset * 2654435761U) >> 24) + seed);
}

void pattern_fill(void *bytes, size_t size_bytes, unsigned seed)
{
    for (size_t i = 0; i < size_bytes; i++) {
        ((unsigned char *)bytes)[i] = pattern_byte(i, seed);
    }
}

bool pattern_matches(const void *bytes, size_t size_bytes, unsigned seed)
{
    for (size_t i = 0; i < size_bytes; i++) {
        if (((const unsigned char *)bytes)[i] != pattern_byte(i, seed)) {
            return false;
        }
    }
    return true;
}

ckptd_tensor trainer_tensor(const char *name, int device, void *stream, size_t size_bytes)
{
    static uint64_t shapes[64];
    static size_t used;
    cr_assert_lt(used, COUNT_OF(shapes));
    shapes[used] = size_bytes;

    ckptd_tensor tensor = CKPTD_TENSOR_INIT;
    tensor.name = name;
    tensor.dtype = CKPTD_UINT8;
    tensor.ndim = 1;
    tensor.shape = &shapes[used++];
    tensor.data = size_bytes > 0 ? cuda_sim_alloc(device, size_bytes) : NULL;
    tensor.size_bytes = size_bytes;
    tensor.memory = CKPTD_CUDA;
    tensor.device = device;
    tensor.stream = stream;
    return tensor;
}

void trainer_launch(const ckptd_tensor *tensor, unsigned seed)
{
    char *bytes = trainer_slot(tensor->size_bytes);
    pattern_fill(bytes, tensor->size_bytes, seed);
    cuda_sim_launch(tensor->device, tensor->stream, tensor->data, bytes, tensor->size_bytes);
    munmap(bytes, tensor->size_bytes);
}

bool trainer_holds(const ckptd_tensor *tensor, unsigned seed)
{
    char *bytes = trainer_slot(tensor->size_bytes);
    cuda_sim_read(bytes, tensor->data, tensor->size_bytes);
    const bool matches = pattern_matches(bytes, tensor->size_bytes, seed);
    munmap(bytes, tensor->size_bytes);
    return matches;
}

char *trainer_slot(size_t size_bytes)
{
    void *slot = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    cr_assert_neq(slot, MAP_FAILED);
    return slot;
}

void trainer_assert_thread_untouched(void)
{
    cuda_context context = NULL;
    cr_assert_eq(cudaGetLastError(), CUDA_OK);
    cr_assert_eq(cuCtxGetCurrent(&context), CUDA_OK);
    cr_assert_null(context);
}

void trainer_assert_released(void)
{
    ASSERT_COUNT(CUDA_SIM_SIDE_STREAMS, 0);
    ASSERT_COUNT(CUDA_SIM_EVENTS, 0);
    ASSERT_COUNT(CUDA_SIM_PINNED_BYTES, 0);
    ASSERT_COUNT(CUDA_SIM_QUEUED_COPIES, 0);
}
