/* A libcudart.so.13 under a driver that is too old for it. The simulator has its other calls. */
#include "tests/support/cuda_sim/calls.h"
#include "tests/support/cuda_sim/sim.h"

/* The reference keeps the linker from dropping the simulator as unused. */
uint64_t (*const cuda_sim_too_new)(cuda_sim_counter) = cuda_sim_count;

cuda_status cudaGetDeviceCount(int *count)
{
    *count = 0;
    return CUDA_OLD_DRIVER;
}
