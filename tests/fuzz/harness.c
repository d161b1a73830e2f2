#include "tests/fuzz/harness.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/format/checksum.h"
#include "common/fs/file.h"

/* From the sanitizers' allocator_interface.h, which gcc does not ship. */
size_t __sanitizer_get_allocated_size(const volatile void *pointer);
int __sanitizer_install_malloc_and_free_hooks(void (*on_malloc)(const volatile void *, size_t),
                                              void (*on_free)(const volatile void *));

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

folder harness_folder;
ckptd_error harness_error;
bool harness_counts_all_threads;

static int report_fd; /* standard error, which -close_fd_mask silences later */
static _Thread_local bool is_marking_thread;
static _Atomic int64_t heap_bytes;
static _Atomic int64_t peak_bytes;

void harness_fail(const char *condition, const char *source, int line)
{
    dprintf(report_fd, "%s:%d: this does not hold: %s\nThe last error was: %s\n", source, line,
            condition, harness_error.message);
    abort();
}

void harness_check_refusal(ckptd_code code)
{
    REQUIRE(code != CKPTD_OK && code != CKPTD_ERR_NO_MEMORY && harness_error.code == code);
    const size_t length = strnlen(harness_error.message, sizeof harness_error.message);
    REQUIRE(length > 0 && length < sizeof harness_error.message);
}

static void on_malloc(const volatile void *pointer, size_t size)
{
    (void)pointer;
    if (!is_marking_thread && !harness_counts_all_threads) {
        return;
    }
    const int64_t now = atomic_fetch_add(&heap_bytes, (int64_t)size) + (int64_t)size;
    int64_t peak = peak_bytes;
    while (now > peak && !atomic_compare_exchange_weak(&peak_bytes, &peak, now)) {
    }
}

static void on_free(const volatile void *pointer)
{
    if (is_marking_thread || harness_counts_all_threads) {
        heap_bytes -= (int64_t)__sanitizer_get_allocated_size(pointer);
    }
}

void harness_mark_heap(void)
{
    is_marking_thread = true;
    heap_bytes = 0;
    peak_bytes = 0;
}

uint64_t harness_heap_peak_bytes(void)
{
    return (uint64_t)peak_bytes;
}

char *harness_fix_checksum(const uint8_t *data, size_t size)
{
    static const char start[] = ",\"checksum\":\"";
    char *copy = malloc(size);
    REQUIRE(copy != NULL);
    memcpy(copy, data, size);
    if (size > CHECKSUM_BYTES &&
        memcmp(copy + size - CHECKSUM_BYTES, start, sizeof start - 1) == 0) {
        const hash_text digits = hash_to_text(hash_bytes(copy, size - CHECKSUM_BYTES));
        memcpy(copy + size - CHECKSUM_BYTES + sizeof start - 1, digits.text, HASH_HEX_LENGTH);
    }
    return copy;
}

buffer harness_read(const char *name)
{
    file opened;
    uint64_t size = 0;
    MUST(file_open(&harness_folder, name, &opened, &size, &harness_error));
    buffer text = {.data = calloc(size + 1, 1), .size = size, .capacity = size + 1};
    MUST(file_read(&opened, text.data, size, 0, &harness_error));
    file_close(&opened);
    return text;
}

static void write_at(int folder_fd, const char *name, const void *data, size_t size)
{
    const int fd = openat(folder_fd, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    REQUIRE(write(fd, data, size) == (ssize_t)size);
    close(fd);
}

void harness_write(const char *name, const void *data, size_t size)
{
    write_at(harness_folder.fd, name, data, size);
}

void harness_seed(const void *data, size_t size)
{
    REQUIRE(target_run(data, size));
    const char *corpus = getenv("CKPTD_FUZZ_SEEDS");
    if (corpus != NULL) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/seed-%s", corpus,
                 hash_to_text(hash_bytes(data, size)).text);
        write_at(AT_FDCWD, path, data, size);
    }
}

static void remove_folder(void)
{
    const folder anywhere = {.fd = AT_FDCWD};
    MUST(folder_remove(&anywhere, harness_folder.path, &harness_error));
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc;
    (void)argv;
    report_fd = dup(STDERR_FILENO);
    const char *parent = getenv("CKPTD_FUZZ_SCRATCH");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/ckptd-fuzz-XXXXXX", parent != NULL ? parent : "/dev/shm");
    REQUIRE(mkdtemp(path) != NULL);
    MUST(folder_open(path, &harness_folder, &harness_error));
    atexit(remove_folder);
    REQUIRE(__sanitizer_install_malloc_and_free_hooks(on_malloc, on_free) != 0);
    target_prepare();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    target_run(data, size);
    return 0;
}
