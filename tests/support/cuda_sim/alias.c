/* A library with the runtime's or the driver's soname, in which dlsym finds the simulator. */
#include "tests/support/cuda_sim/sim.h"

/* The reference keeps the linker from dropping the simulator as unused. */
uint64_t (*const cuda_sim_alias)(cuda_sim_counter) = cuda_sim_count;
