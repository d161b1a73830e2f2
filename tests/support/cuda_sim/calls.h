/* The CUDA functions that the simulator exports, for tests that play the trainer. */
#ifndef CKPTD_TESTS_SUPPORT_CUDA_SIM_CALLS_H
#define CKPTD_TESTS_SUPPORT_CUDA_SIM_CALLS_H

#include "tests/support/cuda_sim/torch.h"
#include "tests/system/gpu/api.h"

#define SIM_DECLARE(result, symbol, ...) result symbol(__VA_ARGS__);
CUDA_RUNTIME_CALLS(SIM_DECLARE)
CUDA_DRIVER_CALLS(SIM_DECLARE)
GPU_RUNTIME_CALLS(SIM_DECLARE)
GPU_DRIVER_CALLS(SIM_DECLARE)
SIM_TORCH_CALLS(SIM_DECLARE)

enum {
    SIM_INVALID_VALUE = 1,
    SIM_NO_MEMORY = 2,
    SIM_BAD_DEVICE = 101,
    SIM_NO_CONTEXT = 201,
    SIM_ALREADY_REGISTERED = 712,
    SIM_NOT_REGISTERED = 713,
    SIM_NOT_SUPPORTED = 801,
    SIM_CAPTURE_UNSUPPORTED = 900,
    SIM_CAPTURE_INVALIDATED = 901
};

#endif
