#include "tests/system/gpu/harness.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util/clock.h"

gpu_settings settings;
const cuda_api *cuda;
gpu_api gpu;
ckptd_error error;

static void say(const char *format, va_list arguments)
{
    fputs("    ", stdout);
    vprintf(format, arguments);
    putchar('\n');
    fflush(stdout);
}

void note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
}

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
    finish(EXIT_FAILURE);
}

void finish(int status)
{
    fflush(stdout);
    _exit(status);
}

static void bind_call(void *member, void *library, const char *symbol)
{
    void *address = dlsym(library, symbol);
    REQUIRE(address != NULL, "%s is missing", symbol);
    memcpy(member, &address, sizeof address);
}

#define BIND_RUNTIME(result, symbol, ...) bind_call(&gpu.symbol, cuda->runtime, #symbol);
#define BIND_DRIVER(result, symbol, ...) bind_call(&gpu.symbol, cuda->driver, #symbol);

void gpu_start(void)
{
    if (cuda_runtime_get(&cuda, &error) != CKPTD_OK) {
        note("%s", error.message);
        finish(EXIT_NO_GPU);
    }
    GPU_RUNTIME_CALLS(BIND_RUNTIME)
    GPU_DRIVER_CALLS(BIND_DRIVER)
    REQUIRE(settings.device < cuda->device_count, "there is no device %d: this process sees %d",
            settings.device, cuda->device_count);
    REQUIRE_CUDA(gpu.cudaSetDevice(settings.device));
}

cuda_stream gpu_stream(void)
{
    cuda_stream stream = NULL;
    REQUIRE_CUDA(cuda->cudaStreamCreateWithFlags(&stream, CUDA_STREAM_NON_BLOCKING));
    return stream;
}

char *gpu_alloc(uint64_t size_bytes)
{
    void *memory = NULL;
    REQUIRE_CUDA(gpu.cudaMalloc(&memory, size_bytes));
    return memory;
}

char *gpu_alloc_pinned(uint64_t size_bytes)
{
    void *memory = NULL;
    REQUIRE_CUDA(gpu.cudaMallocHost(&memory, size_bytes));
    return memory;
}

char *gpu_slot(uint64_t size_bytes)
{
    const int fd = memfd_create("ckptd-gpu-check", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    REQUIRE(fd >= 0 && ftruncate(fd, (off_t)size_bytes) == 0, "memfd: %s", strerror(errno));
    char *slot = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
    REQUIRE(slot != MAP_FAILED, "mapping a memfd: %s", strerror(errno));
    (void)madvise(slot, size_bytes, MADV_DONTFORK);
    REQUIRE(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0, "sealing a memfd: %s",
            strerror(errno));
    close(fd);
    return slot;
}

static uint64_t pattern_word(uint64_t index, unsigned seed)
{
    return (index + 1) * UINT64_C(0x9e3779b97f4a7c15) + seed * UINT64_C(0x0101010101010101);
}

bool host_holds_pattern(const void *bytes, uint64_t size_bytes, unsigned seed)
{
    const uint64_t *words = bytes;
    for (uint64_t i = 0; i < size_bytes / sizeof *words; i++) {
        if (words[i] != pattern_word(i, seed)) {
            return false;
        }
    }
    return true;
}

void gpu_write_pattern(void *memory, uint64_t size_bytes, unsigned seed, cuda_stream stream)
{
    uint64_t *words = (uint64_t *)gpu_alloc_pinned(size_bytes);
    for (uint64_t i = 0; i < size_bytes / sizeof *words; i++) {
        words[i] = pattern_word(i, seed);
    }
    REQUIRE_CUDA(cuda->cudaMemcpyAsync(memory, words, size_bytes, CUDA_COPY_TO_DEVICE, stream));
    REQUIRE_CUDA(cuda->cudaStreamSynchronize(stream));
    REQUIRE_CUDA(gpu.cudaFreeHost(words));
}

bool gpu_holds_pattern(const void *memory, uint64_t size_bytes, unsigned seed, cuda_stream stream)
{
    char *bytes = gpu_alloc_pinned(size_bytes);
    REQUIRE_CUDA(cuda->cudaMemcpyAsync(bytes, memory, size_bytes, CUDA_COPY_TO_HOST, stream));
    REQUIRE_CUDA(cuda->cudaStreamSynchronize(stream));
    const bool holds = host_holds_pattern(bytes, size_bytes, seed);
    REQUIRE_CUDA(gpu.cudaFreeHost(bytes));
    return holds;
}

double ms_since(uint64_t start_ns)
{
    return (double)(clock_ns() - start_ns) / (double)NS_PER_MS;
}

static int compare_times(const void *left, const void *right)
{
    const double a = *(const double *)left;
    const double b = *(const double *)right;
    return (a > b) - (a < b);
}

double note_times(const char *what, double *times_ms)
{
    qsort(times_ms, ROUNDS, sizeof *times_ms, compare_times);
    note("%-44s %9.3f ms  (%.3f to %.3f)", what, times_ms[ROUNDS / 2], times_ms[0],
         times_ms[ROUNDS - 1]);
    return times_ms[ROUNDS / 2];
}
