/* Finding a runtime, and saying why there is none. */
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/lib/cuda/runtime.h"
#include "tests/integration/cuda/trainer.h"

static const cuda_api *api;

TestSuite(runtime, .init = trainer_init, .timeout = TEST_LIMIT_S);

Test(runtime, loading_creates_no_context)
{
    MUST(cuda_runtime_get(&api, &fixture_error));
    cr_assert_eq(api->device_count, 4);
    ASSERT_COUNT(CUDA_SIM_CONTEXTS, 0);
}

Test(runtime, the_copy_in_the_process_comes_first)
{
    unsetenv("CKPTD_CUDART");
    void *own = dlopen(SIM_12_PATH, RTLD_NOW | RTLD_LOCAL);
    cr_assert_not_null(own, "%s", dlerror());
    MUST(cuda_runtime_get(&api, &fixture_error));
    cr_assert_eq(api->runtime, own);
    cr_assert_null(dlopen("libcudart.so.13", RTLD_NOW | RTLD_NOLOAD));
}

Test(runtime, one_that_is_too_new_for_the_driver_gives_way_to_the_next)
{
    unsetenv("CKPTD_CUDART");
    cr_assert_not_null(dlopen(SIM_13_PATH, RTLD_NOW | RTLD_LOCAL), "%s", dlerror());
    void *older = dlopen(SIM_12_PATH, RTLD_NOW | RTLD_LOCAL);
    cr_assert_not_null(older, "%s", dlerror());

    cuda_sim_fail("cudaGetDeviceCount", 0, 1, CUDA_NO_DEVICE);
    MUST_FAIL(cuda_runtime_get(&api, &fixture_error), CKPTD_ERR_CUDA, "libcudart.so.13: ");
    cr_assert(strstr(fixture_error.message, "580 for CUDA 13") != NULL &&
                  strstr(fixture_error.message, "libcudart.so.12: ") != NULL &&
                  strstr(fixture_error.message, "CUDA_VISIBLE_DEVICES") != NULL,
              "%s", fixture_error.message);

    MUST(cuda_runtime_get(&api, &fixture_error));
    cr_assert_eq(api->runtime, older);
    cr_assert_eq(api->device_count, 4);
}

Test(runtime, a_named_runtime_has_no_fallback)
{
    setenv("CKPTD_CUDART", SIM_PATH ".absent", 1);
    MUST_FAIL(cuda_runtime_get(&api, &fixture_error), CKPTD_ERR_CUDA, "CKPTD_CUDART: " SIM_PATH);
    setenv("CKPTD_CUDART", "libm.so.6", 1);
    MUST_FAIL(cuda_runtime_get(&api, &fixture_error), CKPTD_ERR_CUDA,
              "libm.so.6: cudaGetDeviceCount is missing");
}

Test(runtime, no_driver_is_explained_and_not_remembered)
{
    cuda_sim_fail("cudaGetDeviceCount", 0, 1, CUDA_OLD_DRIVER);
    MUST_FAIL(cuda_runtime_get(&api, &fixture_error), CKPTD_ERR_CUDA, "no NVIDIA driver");
    trainer_assert_thread_untouched();
    MUST(cuda_runtime_get(&api, &fixture_error));
}

Test(runtime, no_device_is_explained)
{
    setenv("CKPTD_SIM_DEVICES", "0", 1);
    MUST_FAIL(cuda_runtime_get(&api, &fixture_error), CKPTD_ERR_CUDA, "CUDA_VISIBLE_DEVICES");
}

Test(runtime, a_forked_child_is_refused_without_a_cuda_call)
{
    cuda_pins *pins = NULL;
    char *slot = trainer_slot(4096);
    MUST(cuda_pin(slot, 4096, 0, &pins, &fixture_error));
    const pid_t child = fork();
    if (child == 0) {
        const uint64_t calls = cuda_sim_count(CUDA_SIM_CALLS);
        cuda_unpin(pins);
        const bool refused = cuda_pin(slot, 4096, 0, &pins, &fixture_error) == CKPTD_ERR_CUDA &&
                             strstr(fixture_error.message, "forked") != NULL;
        _exit(refused && cuda_sim_count(CUDA_SIM_CALLS) == calls ? 0 : 1);
    }
    int status = -1;
    cr_assert_eq(waitpid(child, &status, 0), child);
    cr_assert_eq(status, 0);
    cuda_unpin(pins);
    trainer_assert_released();
}
