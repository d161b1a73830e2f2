/* Checks through the public API and a real daemon. */
#include <dlfcn.h>
#include <limits.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/size.h"
#include "common/util/text.h"
#include "tests/system/gpu/harness.h"

enum { TENSORS = 256, SHORT_TIMEOUT_MS = 1000 };

/* A run whose tensors are equal slices of one allocation. */
typedef struct trainer {
    ckptd *handle;
    char *memory;
    cuda_stream stream;
    uint64_t elements;
    ckptd_tensor tensors[TENSORS];
    char names[TENSORS][24];
} trainer;

/* A timeout of 0 is the default one. */
static ckptd *open_run(const char *name, uint64_t timeout_ms)
{
    char path[PATH_MAX];
    ckptd *handle = NULL;
    ckptd_options options = CKPTD_OPTIONS_INIT;
    options.keep_last = 1;
    options.timeout_ms = timeout_ms;
    snprintf(path, sizeof path, "%s/%s", settings.folder, name);
    REQUIRE_OK(ckptd_open(path, &options, &handle, &error));
    return handle;
}

static void describe(ckptd_tensor *tensor, const char *name, void *data, const uint64_t *elements,
                     int device, cuda_stream stream)
{
    *tensor = CKPTD_TENSOR_INIT;
    tensor->name = name;
    tensor->dtype = CKPTD_FLOAT32;
    tensor->ndim = 1;
    tensor->shape = elements;
    tensor->data = data;
    tensor->size_bytes = *elements * sizeof(float);
    tensor->memory = CKPTD_CUDA;
    tensor->device = device;
    tensor->stream = stream;
}

static trainer *trainer_start(const char *run)
{
    static trainer own;
    gpu_start();
    own.memory = gpu_alloc(settings.size_bytes);
    own.stream = gpu_stream();
    own.elements = settings.size_bytes / TENSORS / sizeof(float);
    for (int i = 0; i < TENSORS; i++) {
        snprintf(own.names[i], sizeof own.names[i], "layer/%d", i);
        describe(&own.tensors[i], own.names[i],
                 own.memory + settings.size_bytes / TENSORS * (size_t)i, &own.elements,
                 settings.device, own.stream);
    }
    own.handle = open_run(run, 0);
    return &own;
}

static void trainer_prepare(const trainer *own)
{
    ckptd_stats stats = CKPTD_STATS_INIT;
    REQUIRE_OK(ckptd_prepare(own->handle, own->tensors, TENSORS, 0, &error));
    ckptd_get_stats(own->handle, &stats);
    REQUIRE(stats.slots > 0 && stats.pinned == stats.slots, "%u of %u slots are pinned",
            stats.pinned, stats.slots);
}

static void trainer_save(const trainer *own, int64_t step)
{
    REQUIRE_OK(ckptd_save(own->handle, step, own->tensors, TENSORS, NULL, NULL, &error));
}

/* A step's state is the pattern with that seed. */
static int64_t trainer_restore(const trainer *own)
{
    int64_t step = -1;
    REQUIRE_CUDA(gpu.cudaMemsetAsync(own->memory, 0, settings.size_bytes, own->stream));
    REQUIRE_OK(ckptd_restore(own->handle, own->tensors, TENSORS, NULL, &step, &error));
    REQUIRE(gpu_holds_pattern(own->memory, settings.size_bytes, (unsigned)step, own->stream),
            "step %lld came back with the wrong bytes", (long long)step);
    return step;
}

static void round_trip_every_device(void)
{
    static ckptd_tensor tensors[CUDA_MAX_DEVICES];
    static char names[CUDA_MAX_DEVICES][24];
    static const uint64_t elements = MIB;
    const size_t count = (size_t)cuda->device_count;
    ckptd *handle = open_run("devices", 0);
    for (int device = 0; device < cuda->device_count; device++) {
        ckptd_tensor *tensor = &tensors[device];
        REQUIRE_CUDA(gpu.cudaSetDevice(device));
        snprintf(names[device], sizeof names[device], "device/%d", device);
        describe(tensor, names[device], gpu_alloc(elements * sizeof(float)), &elements, device,
                 NULL);
        gpu_write_pattern(tensor->data, tensor->size_bytes, (unsigned)device, NULL);
    }
    REQUIRE_OK(ckptd_save(handle, 1, tensors, count, NULL, NULL, &error));
    for (size_t i = 0; i < count; i++) {
        REQUIRE_CUDA(gpu.cudaSetDevice(tensors[i].device));
        REQUIRE_CUDA(gpu.cudaMemsetAsync(tensors[i].data, 0, tensors[i].size_bytes, NULL));
    }
    REQUIRE_OK(ckptd_restore(handle, tensors, count, NULL, NULL, &error));
    for (size_t i = 0; i < count; i++) {
        REQUIRE_CUDA(gpu.cudaSetDevice(tensors[i].device));
        REQUIRE(gpu_holds_pattern(tensors[i].data, tensors[i].size_bytes, (unsigned)i, NULL),
                "device %zu came back with the wrong bytes", i);
    }
    REQUIRE_OK(ckptd_close(handle, &error));
    note("one save from all %zu devices: right", count);
}

void check_round_trip(void)
{
    const trainer *own = trainer_start("round-trip");
    trainer_prepare(own);
    gpu_write_pattern(own->memory, settings.size_bytes, 1, own->stream);
    trainer_save(own, 1);
    REQUIRE(trainer_restore(own) == 1, "step 1 is not the latest");
    note("%s in %d tensors, overwritten on their stream after the save: right",
         text_size(settings.size_bytes).text, TENSORS);

    cuda_stream other = gpu_stream();
    gpu_write_pattern(own->memory, settings.size_bytes, 2, own->stream);
    trainer_save(own, 2);
    REQUIRE_OK(ckptd_fence(own->handle, &error));
    REQUIRE_CUDA(gpu.cudaMemsetAsync(own->memory, 0, settings.size_bytes, other));
    REQUIRE_CUDA(cuda->cudaStreamSynchronize(other));
    REQUIRE(trainer_restore(own) == 2, "step 2 is not the latest");
    note("overwritten on another stream after ckptd_fence: right");
    REQUIRE_OK(ckptd_close(own->handle, &error));
    round_trip_every_device();
}

static _Noreturn void save_and_die(void)
{
    const trainer *own = trainer_start("killed");
    trainer_prepare(own);
    gpu_write_pattern(own->memory, settings.size_bytes, 1, own->stream);
    trainer_save(own, 1);
    REQUIRE_OK(ckptd_wait(own->handle, CKPTD_ALL_SAVES, &error));
    gpu_write_pattern(own->memory, settings.size_bytes, 2, own->stream);
    trainer_save(own, 2);
    raise(SIGKILL);
    finish(1);
}

void check_kill(void)
{
    int status = 0;
    const pid_t child = fork();
    if (child == 0) {
        save_and_die();
    }
    REQUIRE(child > 0 && waitpid(child, &status, 0) == child && WIFSIGNALED(status) &&
                WTERMSIG(status) == SIGKILL,
            "the trainer did not reach its SIGKILL");
    const trainer *own = trainer_start("killed");
    const int64_t step = trainer_restore(own);
    note("killed %s the copy of step 2 was handed over; step %lld came back whole",
         step == 1 ? "before" : "after", (long long)step);
    gpu_write_pattern(own->memory, settings.size_bytes, 3, own->stream);
    trainer_save(own, 3);
    REQUIRE(trainer_restore(own) == 3, "the next save is not the latest");
    REQUIRE_OK(ckptd_close(own->handle, &error));
}

static double time_bare_copy(const trainer *own, char *pinned)
{
    const uint64_t start_ns = clock_ns();
    REQUIRE_CUDA(cuda->cudaMemcpyAsync(pinned, own->memory, settings.size_bytes, CUDA_COPY_TO_HOST,
                                       own->stream));
    REQUIRE_CUDA(cuda->cudaStreamSynchronize(own->stream));
    return ms_since(start_ns);
}

void check_speed(void)
{
    const trainer *own = trainer_start("speed");
    char *pinned = gpu_alloc_pinned(settings.size_bytes);
    double bare_ms[ROUNDS];
    double call_ms[ROUNDS];
    double staged_ms[ROUNDS];
    trainer_prepare(own);
    gpu_write_pattern(own->memory, settings.size_bytes, ROUNDS, own->stream);
    for (int round = 0; round < ROUNDS; round++) {
        bare_ms[round] = time_bare_copy(own, pinned);
        const uint64_t start_ns = clock_ns();
        trainer_save(own, round + 1);
        call_ms[round] = ms_since(start_ns);
        REQUIRE_OK(ckptd_fence(own->handle, &error));
        staged_ms[round] = ms_since(start_ns);
        REQUIRE_OK(ckptd_wait(own->handle, CKPTD_ALL_SAVES, &error));
    }
    REQUIRE(trainer_restore(own) == ROUNDS, "the last save is not the latest");
    REQUIRE_OK(ckptd_close(own->handle, &error));

    note("%s in %d tensors; medians of %d interleaved rounds", text_size(settings.size_bytes).text,
         TENSORS, ROUNDS);
    const double bare = note_times("one bare pinned cudaMemcpyAsync", bare_ms);
    note_times("ckptd_save returns", call_ms);
    const double staged = note_times("staged (ckptd_save and ckptd_fence)", staged_ms);
    note("staging takes %.2f times the bare copy, at %.1f GB/s", staged / bare,
         (double)settings.size_bytes / staged / 1e6);
}

static void trainer_defer(trainer *own)
{
    for (int i = 0; i < TENSORS; i++) {
        own->tensors[i].flags = CKPTD_DEFERRED;
    }
}

/* The longest of the 4-byte copies, such as loss.item(), made back to back for `span_ms`. */
static double longest_item_ms(const trainer *own, char *host, double span_ms)
{
    double longest_ms = 0;
    const uint64_t began_ns = clock_ns();
    do {
        const uint64_t start_ns = clock_ns();
        REQUIRE_CUDA(cuda->cudaMemcpyAsync(host, own->memory, 4, CUDA_COPY_TO_HOST, own->stream));
        REQUIRE_CUDA(cuda->cudaStreamSynchronize(own->stream));
        const double took_ms = ms_since(start_ns);
        longest_ms = took_ms > longest_ms ? took_ms : longest_ms;
    } while (ms_since(began_ns) < span_ms);
    return longest_ms;
}

/* Saves behind a write that is still queued, and overwrites on another stream after the fence. */
static void check_overlap_order(const trainer *own)
{
    cuda_stream other = gpu_stream();
    char *host = gpu_alloc_pinned(settings.size_bytes);
    gpu_write_pattern(own->memory, settings.size_bytes, 1, own->stream);
    (void)time_bare_copy(own, host);
    REQUIRE_CUDA(gpu.cudaMemsetAsync(own->memory, 0, settings.size_bytes, own->stream));
    REQUIRE_CUDA(cuda->cudaStreamSynchronize(own->stream));
    REQUIRE_CUDA(cuda->cudaMemcpyAsync(own->memory, host, settings.size_bytes, CUDA_COPY_TO_DEVICE,
                                       own->stream));
    trainer_save(own, 1);
    REQUIRE_OK(ckptd_fence(own->handle, &error));
    REQUIRE_CUDA(gpu.cudaMemsetAsync(own->memory, 0, settings.size_bytes, other));
    REQUIRE_CUDA(cuda->cudaStreamSynchronize(other));
    REQUIRE(trainer_restore(own) == 1, "step 1 is not the latest");
    note("saved behind queued work, and overwritten after the fence: right");
}

void check_overlap(void)
{
    trainer *own = trainer_start("overlap");
    trainer_defer(own);
    trainer_prepare(own);
    check_overlap_order(own);
    trainer_save(own, 2);
    REQUIRE_OK(ckptd_abandon(own->handle, "a check", &error));
    REQUIRE(ckptd_wait(own->handle, CKPTD_ALL_SAVES, &error) == CKPTD_ERR_INVALID,
            "an abandoned save did not fail");
    REQUIRE(trainer_restore(own) == 1, "an abandoned save was committed");
    note("an abandoned save: not committed");
    REQUIRE_OK(ckptd_close(own->handle, &error));
}

void check_overlap_speed(void)
{
    trainer *own = trainer_start("overlap-speed");
    char *pinned = gpu_alloc_pinned(settings.size_bytes);
    double bare_ms[ROUNDS];
    double hurried_ms[ROUNDS];
    double stall_ms[ROUNDS];
    double item_ms[ROUNDS];
    trainer_defer(own);
    trainer_prepare(own);
    gpu_write_pattern(own->memory, settings.size_bytes, ROUNDS, own->stream);
    for (int round = 0; round < ROUNDS; round++) {
        bare_ms[round] = time_bare_copy(own, pinned);
        const uint64_t start_ns = clock_ns();
        trainer_save(own, round + 1);
        REQUIRE_OK(ckptd_fence(own->handle, &error));
        hurried_ms[round] = ms_since(start_ns);
        REQUIRE_OK(ckptd_wait(own->handle, CKPTD_ALL_SAVES, &error));

        ckptd_stats stats = CKPTD_STATS_INIT;
        trainer_save(own, round + 1);
        item_ms[round] = longest_item_ms(own, pinned, 2 * bare_ms[round]);
        REQUIRE_OK(ckptd_fence(own->handle, &error));
        ckptd_get_stats(own->handle, &stats);
        stall_ms[round] = (double)stats.last_stall_ns / 1e6;
        REQUIRE_OK(ckptd_wait(own->handle, CKPTD_ALL_SAVES, &error));
    }
    REQUIRE(trainer_restore(own) == ROUNDS, "the last save is not the latest");
    REQUIRE_OK(ckptd_close(own->handle, &error));

    const double bare = note_times("one bare pinned cudaMemcpyAsync", bare_ms);
    const double hurried = note_times("deferred, and fenced at once", hurried_ms);
    const double stall = note_times("save plus fence, two bare copies' time apart", stall_ms);
    const double item = note_times("the longest 4-byte copy between them", item_ms);
    note("against the bare copy: fenced at once %.2f, stall %.3f, longest 4-byte copy %.3f",
         hurried / bare, stall / bare, item / bare);
}

void check_runtimes(void)
{
    static const char *const sonames[] = {"libcudart.so.13", "libcudart.so.12"};
    for (size_t i = 0; i < COUNT_OF(sonames); i++) {
        const bool is_loaded = dlopen(sonames[i], RTLD_NOW | RTLD_LOCAL) != NULL;
        note("%s is %s", sonames[i], is_loaded ? "loaded" : "not there");
    }
    const trainer *own = trainer_start("runtimes");
    gpu_write_pattern(own->memory, settings.size_bytes, 1, own->stream);
    trainer_save(own, 1);
    REQUIRE(trainer_restore(own) == 1, "step 1 is not the latest");
    REQUIRE_OK(ckptd_close(own->handle, &error));
    note("a save and a restore through %s: right", cuda->name);
}

static bool are_slots_pinned(const trainer *own)
{
    ckptd_stats stats = CKPTD_STATS_INIT;
    ckptd_get_stats(own->handle, &stats);
    return stats.slots > 0 && stats.pinned == stats.slots;
}

void check_pinning(void)
{
    trainer *own = trainer_start("pinning");
    REQUIRE_OK(ckptd_close(own->handle, &error));
    own->handle = open_run("pinning", 2 * (uint64_t)SHORT_TIMEOUT_MS);
    gpu_write_pattern(own->memory, settings.size_bytes, 1, own->stream);
    uint64_t start_ns = clock_ns();
    trainer_save(own, 1);
    note("a first save with no prepare and a timeout of 2 s: %.0f ms", ms_since(start_ns));
    while (ckptd_wait(own->handle, CKPTD_ALL_SAVES, &error) != CKPTD_OK) {
        REQUIRE(error.code == CKPTD_ERR_TIMEOUT, "%s", error.message); /* a slow disk */
    }
    REQUIRE_OK(ckptd_close(own->handle, &error));

    own->handle = open_run("pinning", 0);
    REQUIRE(trainer_restore(own) == 1, "step 1 is not the latest");
    start_ns = clock_ns();
    REQUIRE_OK(ckptd_prepare(own->handle, own->tensors, TENSORS, 0, &error));
    REQUIRE(are_slots_pinned(own), "prepare did not pin the slots");
    note("prepare pinned the slots in %.0f ms", ms_since(start_ns));
    REQUIRE_OK(ckptd_close(own->handle, &error));
}

static void block_stream(void *gate)
{
    while (sem_wait(gate) != 0) {
    }
}

void check_stuck(void)
{
    static const uint64_t elements[] = {256, MIB};
    static sem_t gate;
    gpu_start();
    cuda_stream stream = gpu_stream();
    ckptd_tensor tensors[2];
    describe(&tensors[0], "sound", gpu_alloc(KIB), &elements[0], settings.device, stream);
    describe(&tensors[1], "overrun", gpu_alloc(KIB), &elements[1], settings.device, stream);
    ckptd *handle = open_run("stuck", SHORT_TIMEOUT_MS);
    REQUIRE_OK(ckptd_prepare(handle, tensors, 2, 0, &error));
    gpu_write_pattern(tensors[0].data, KIB, 1, stream);

    REQUIRE(sem_init(&gate, 0, 0) == 0, "no semaphore could be made");
    REQUIRE_CUDA(gpu.cudaLaunchHostFunc(stream, block_stream, &gate));
    REQUIRE(ckptd_save(handle, 1, tensors, 2, NULL, NULL, &error) == CKPTD_ERR_TIMEOUT,
            "a save whose second copy overruns its allocation did not time out");
    note("%s", error.message);
    REQUIRE(ckptd_fence(handle, &error) == CKPTD_ERR_TIMEOUT, "the fence did not time out");
    sem_post(&gate);

    REQUIRE_OK(ckptd_save(handle, 2, tensors, 1, NULL, NULL, &error));
    REQUIRE_CUDA(gpu.cudaMemsetAsync(tensors[0].data, 0, KIB, stream));
    REQUIRE_OK(ckptd_restore(handle, tensors, 1, NULL, NULL, &error));
    REQUIRE(gpu_holds_pattern(tensors[0].data, KIB, 1, stream), "the next save has wrong bytes");
    REQUIRE_OK(ckptd_close(handle, &error));
}
