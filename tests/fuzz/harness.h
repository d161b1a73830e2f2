/* What the fuzz targets share. Each is a program that defines the two target_* functions. */
#ifndef CKPTD_TESTS_FUZZ_HARNESS_H
#define CKPTD_TESTS_FUZZ_HARNESS_H

#include <stdbool.h>

#include "common/fs/folder.h"
#include "common/util/size.h"

/* Runs once, and gives its seeds to harness_seed. */
void target_prepare(void);

/* Returns whether the product accepted the input. */
bool target_run(const uint8_t *data, size_t size);

/* Requires that the target accepts it, and writes it into the folder $CKPTD_FUZZ_SEEDS. */
void harness_seed(const void *data, size_t size);

/* A folder of this process's own, in memory if possible. */
extern folder harness_folder;
extern ckptd_error harness_error;

_Noreturn void harness_fail(const char *condition, const char *source, int line);

#define REQUIRE(condition) ((condition) ? (void)0 : harness_fail(#condition, __FILE__, __LINE__))
/* `call` must pass &harness_error. */
#define MUST(call) REQUIRE((call) == CKPTD_OK)

/* That harness_error has this code and a message. */
void harness_check_refusal(ckptd_code code);

/* The most heap that was in use at once since the mark, beyond what was in use then. libFuzzer
 * has a thread that allocates too, so only the marking one counts unless the flag is set. */
extern bool harness_counts_all_threads;
void harness_mark_heap(void);
uint64_t harness_heap_peak_bytes(void);

/* What parsing may take for JSON of this size: cJSON has a node of 64 bytes for "0,". */
static inline uint64_t harness_json_allowance(size_t size)
{
    return 48 * size + 16 * KIB;
}

/* A copy in an allocation of exactly that size. If it ends like a checksum, the checksum is made
 * right. */
char *harness_fix_checksum(const uint8_t *data, size_t size);

/* Files in harness_folder. */
buffer harness_read(const char *name);
void harness_write(const char *name, const void *data, size_t size);

#endif
