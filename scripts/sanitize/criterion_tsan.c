/* Lets Criterion start under ThreadSanitizer on x86-64.
 *
 * Criterion's sandbox shares memory with each test at 0x200000000000 + rand_r() * 16 MiB, and
 * aborts after a few addresses that are taken. ThreadSanitizer reserves nearly all of that range.
 * This rand_r steers the choice to the part that it leaves to programs, just below where they are
 * loaded. Its values are useless for anything else, so tests must not call it. */
#include <stdint.h>
#include <stdlib.h>

#define SANDBOX_BASE UINT64_C(0x200000000000)
#define SANDBOX_STRIDE (UINT64_C(1) << 24)
#define FREE_BASE UINT64_C(0x550000000000)
#define FREE_STRIDES 0x4000U

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
__attribute__((visibility("default"))) int rand_r(unsigned *seed)
{
    *seed = *seed * 1103515245U + 12345U;
    return (int)((FREE_BASE - SANDBOX_BASE) / SANDBOX_STRIDE + (*seed >> 16) % FREE_STRIDES);
}
