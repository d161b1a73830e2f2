/* What the GPU checks share. Each check has a process of its own, since a CUDA error can last as
 * long as the process; so a check frees nothing, and fails by exiting. */
#ifndef CKPTD_TESTS_SYSTEM_GPU_HARNESS_H
#define CKPTD_TESTS_SYSTEM_GPU_HARNESS_H

#include <stdbool.h>

#include "client/lib/cuda/runtime.h"
#include "client/lib/cuda/staging.h"
#include "common/util/error.h"
#include "tests/system/gpu/api.h"

enum { EXIT_USAGE = 2, EXIT_NO_GPU = 77, ROUNDS = 7 };

typedef struct gpu_settings {
    int device;
    uint64_t size_bytes; /* of the state; a multiple of 1 MiB */
    const char *folder;  /* private, and removed at the end */
} gpu_settings;

typedef struct gpu_api {
    GPU_RUNTIME_CALLS(CUDA_CALL_MEMBER)
    GPU_DRIVER_CALLS(CUDA_CALL_MEMBER)
} gpu_api;

extern gpu_settings settings;
extern const cuda_api *cuda; /* the library's own table */
extern gpu_api gpu;
extern ckptd_error error;

/* Loads CUDA and selects the device, or exits with EXIT_NO_GPU. */
void gpu_start(void);

void note(const char *format, ...) PRINTF_LIKE(1);
_Noreturn void fail(const char *format, ...) PRINTF_LIKE(1);
_Noreturn void finish(int status);

#define REQUIRE(condition, ...) ((condition) ? (void)0 : fail(__VA_ARGS__))
#define REQUIRE_OK(call) REQUIRE((call) == CKPTD_OK, "%s", error.message)
#define REQUIRE_CUDA(call) REQUIRE_OK(cuda_check(cuda, call, #call, &error))

cuda_stream gpu_stream(void);
char *gpu_alloc(uint64_t size_bytes);
char *gpu_alloc_pinned(uint64_t size_bytes);

/* A sealed memfd, mapped and faulted in as the library's slots are. */
char *gpu_slot(uint64_t size_bytes);

/* Each seed stands for other bytes, which vary along the buffer. These two wait for `stream`. */
void gpu_write_pattern(void *memory, uint64_t size_bytes, unsigned seed, cuda_stream stream);
bool gpu_holds_pattern(const void *memory, uint64_t size_bytes, unsigned seed, cuda_stream stream);
bool host_holds_pattern(const void *bytes, uint64_t size_bytes, unsigned seed);

double ms_since(uint64_t start_ns);

/* Notes the median and the range of ROUNDS times, and gives the median. */
double note_times(const char *what, double *times_ms);

/* staging_checks.c */
void check_registration(void);
void check_windows(void);
void check_ordering(void);
void check_latency(void);
void check_memory_kinds(void);
void check_capture(void);

/* run_checks.c */
void check_round_trip(void);
void check_kill(void);
void check_speed(void);
void check_overlap(void);
void check_overlap_speed(void);
void check_runtimes(void);
void check_pinning(void);
void check_stuck(void);

#endif
