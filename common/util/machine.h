/* What this machine allows this process. */
#ifndef CKPTD_UTIL_MACHINE_H
#define CKPTD_UTIL_MACHINE_H

#include <stdint.h>

/* The smaller of RAM and the limits of this process's cgroup and its parents. */
uint64_t machine_memory_bytes(void);

/* How much of that could still be taken without the OOM killer. Cached files count as free. */
uint64_t machine_available_bytes(void);

/* Raises the limit on open descriptors as far as it goes, and returns it. */
uint64_t machine_raise_fd_limit(void);

/* Without changing it, which other threads would notice. 077 if the kernel does not say. */
unsigned machine_umask(void);

#endif
