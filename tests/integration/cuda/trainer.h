/* A trainer's tensors on simulated devices. Criterion gives each test a process of its own, and so
 * a fresh simulator. */
#ifndef CKPTD_TESTS_INTEGRATION_CUDA_TRAINER_H
#define CKPTD_TESTS_INTEGRATION_CUDA_TRAINER_H

#include "client/lib/cuda/staging.h"
#include "tests/support/c/fixture.h"
#include "tests/support/cuda_sim/calls.h"
#include "tests/support/cuda_sim/sim.h"

#define ASSERT_COUNT(counter, expected)                                              \
    cr_assert_eq(cuda_sim_count(counter), (uint64_t)(expected), #counter " is %llu", \
                 (unsigned long long)cuda_sim_count(counter))

/* Points the library at the simulator. */
void trainer_init(void);

/* Each seed stands for other bytes, which vary along the buffer. */
void pattern_fill(void *bytes, size_t size_bytes, unsigned seed);
bool pattern_matches(const void *bytes, size_t size_bytes, unsigned seed);

ckptd_tensor trainer_tensor(const char *name, int device, void *stream, size_t size_bytes);

/* Queues a kernel on the tensor's stream that writes the seed's bytes. */
void trainer_launch(const ckptd_tensor *tensor, unsigned seed);

/* Whether the tensor holds the seed's bytes now. It forces nothing. */
bool trainer_holds(const ckptd_tensor *tensor, unsigned seed);

/* Page-aligned host memory, which costs nothing until it is touched. */
char *trainer_slot(size_t size_bytes);

/* The calling thread has no context, and no error left over. */
void trainer_assert_thread_untouched(void);

/* No stream, event, pin or queued copy is left. */
void trainer_assert_released(void);

#endif
