/* A trainer's tensors on simulated devices. Criterion gives each test a process of its own, and so
 * a fresh simulator. */
#ifndef CKPTD_TESTS_CUDA_FIXTURE_H
#define CKPTD_TESTS_CUDA_FIXTURE_H

#include <criterion/criterion.h>
#include <string.h>

#include "ckptd.h"
#include "client/lib/cuda/staging.h"
#include "tests/cuda/sim/calls.h"
#include "tests/cuda/sim/sim.h"

extern ckptd_error error;

#define ASSERT_OK(call) cr_assert_eq((call), CKPTD_OK, "%s", error.message)
#define ASSERT_FAILS(call, code, text)                                        \
    do {                                                                      \
        cr_assert_eq((call), code, "%s", error.message);                      \
        cr_assert_not_null(strstr(error.message, text), "%s", error.message); \
    } while (0)
#define ASSERT_COUNT(counter, expected)                                              \
    cr_assert_eq(cuda_sim_count(counter), (uint64_t)(expected), #counter " is %llu", \
                 (unsigned long long)cuda_sim_count(counter))

/* Points the library at the simulator. */
void fixture_init(void);

/* Each seed stands for other bytes, which vary along the buffer. */
void pattern_fill(void *bytes, size_t size_bytes, unsigned seed);
bool pattern_matches(const void *bytes, size_t size_bytes, unsigned seed);

ckptd_tensor fixture_tensor(const char *name, int device, void *stream, size_t size_bytes);

/* Queues a kernel on the tensor's stream that writes the seed's bytes. */
void fixture_launch(const ckptd_tensor *tensor, unsigned seed);

/* Whether the tensor holds the seed's bytes now. It forces nothing. */
bool fixture_holds(const ckptd_tensor *tensor, unsigned seed);

/* Page-aligned host memory, which costs nothing until it is touched. */
char *fixture_slot(size_t size_bytes);

/* The calling thread has no context, and no error left over. */
void fixture_assert_thread_untouched(void);

/* No stream, event, pin or queued copy is left. */
void fixture_assert_released(void);

#endif
