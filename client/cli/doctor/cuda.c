/* Can a slot be pinned for the GPU? A machine without one has no fault. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/doctor/check_groups.h"
#include "client/cli/ui/output.h"
#include "client/lib/internal/internal.h"
#include "common/util/text.h"
#include "proto/message.h"

static bool is_gpu_offered(void)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    const bool is_hidden = visible != NULL && (visible[0] == '\0' || visible[0] == '-');
    return !is_hidden && access("/dev/nvidiactl", F_OK) == 0;
}

static void explain_absence(const check_context *self, const ckptd_error *error)
{
    const char *named = getenv("CKPTD_CUDART");
    const bool was_loaded = strstr(error->message, "(CUDA error ") != NULL;
    if (!was_loaded && named != NULL && named[0] != '\0') {
        check_runner_report(self, GRADE_FAULT,
                            "set CKPTD_CUDART to a libcudart.so.12 or .13, or unset it", "%s",
                            error->message);
    } else if (!is_gpu_offered()) {
        check_runner_report(self, GRADE_NOTE, NULL,
                            "no NVIDIA GPU is visible; tensors in host memory need none");
    } else if (was_loaded) {
        check_runner_report(
            self, GRADE_WARNING,
            "check that `nvidia-smi` works here, and set CKPTD_CUDART to the trainer's own runtime",
            "%s", error->message);
    } else {
        check_runner_report(
            self, GRADE_NOTE, "to check pinning, set CKPTD_CUDART to the trainer's libcudart",
            "there is a GPU, but no CUDA runtime on the loader's path; PyTorch brings its "
            "own, which saves use");
    }
}

static void check_pinning(const check_context *self)
{
    /* Pinning needs a context, whose memory the job may be about to ask for. */
    if (self->facts->open_runs > 0) {
        check_runner_report(self, GRADE_NOTE, NULL,
                            "not tried, so as to take no GPU memory from a live job");
        return;
    }
    probe_slot *made = NULL;
    ckptd_error error;
    if (probe_make_slot(MESSAGE_MIN_RING_BYTES, &made, &error) != CKPTD_OK) {
        check_runner_report(self, GRADE_NOTE, NULL, "not tried, since there is no slot to pin");
        return;
    }
    if (probe_pin_slot(made, 0, &error) == CKPTD_OK) {
        check_runner_report(self, GRADE_OK, NULL, "a slot of %s was pinned for device 0",
                            text_size(MESSAGE_MIN_RING_BYTES).text);
    } else {
        check_runner_report(
            self, GRADE_WARNING,
            "try again with the GPU idle; a sandbox or virtual GPU must allow cudaHostRegister",
            "%s; unpinned slots work, but saves stall for longer", error.message);
    }
    probe_free_slot(made);
}

static void check_cuda(check_context *self)
{
    check_runner_step(self, "cuda", "loading CUDA");
    probe_cuda cuda;
    ckptd_error error = {0};
    if (probe_load_cuda(&cuda, &error) != CKPTD_OK) {
        explain_absence(self, &error);
    } else if (cuda.device_count == 0) {
        check_runner_report(self, GRADE_NOTE, NULL,
                            "the runtime sees no GPU; tensors in host memory need none");
    } else {
        check_runner_report(self, GRADE_OK, NULL, "%s sees %d device%s", cuda.runtime_name,
                            cuda.device_count, output_plural((uint64_t)cuda.device_count));
        check_runner_step(self, "pinning", "pinning a slot");
        check_pinning(self);
    }
}

const check_group cuda_checks = {
    "cuda", check_cuda,
    "check that `nvidia-smi` answers; with many GPUs, turn persistence mode on"};
