/* What the staging code assumes of CUDA, checked below the public API, where a check decides when
 * a copy is awaited. */
#include <pthread.h>
#include <string.h>

#include "client/lib/cuda/pins.h"
#include "common/util/clock.h"
#include "common/util/text.h"
#include "tests/system/gpu/harness.h"

/* One tensor of the whole size, and a pinned slot for it. */
typedef struct rig {
    cuda_stager *stager;
    cuda_pins *pins;
    cuda_copy copy;
    char *memory;
} rig;

static rig failpoint_make(uint64_t slot_bytes, uint64_t size_bytes)
{
    gpu_start();
    rig made = {.memory = gpu_alloc(size_bytes)};
    made.copy = (cuda_copy){.name = "state",
                            .source = made.memory,
                            .target = gpu_slot(slot_bytes),
                            .size_bytes = size_bytes,
                            .device = settings.device,
                            .stream = gpu_stream()};
    REQUIRE_OK(cuda_stager_create(&made.stager, &error));
    REQUIRE_OK(cuda_pin(made.copy.target, slot_bytes, settings.device, &made.pins, &error));
    gpu_write_pattern(made.memory, size_bytes, 1, made.copy.stream);
    return made;
}

static cuda_batch *failpoint_start(const rig *own)
{
    cuda_batch *batch = NULL;
    REQUIRE_OK(cuda_stage_check(own->stager, &own->copy, 1, &error));
    REQUIRE_OK(cuda_stage_start(own->stager, own->pins, &own->copy, 1, &batch, &error));
    return batch;
}

static void failpoint_stage_pattern(const rig *own, unsigned seed, const char *what)
{
    REQUIRE_OK(cuda_stage_finish(failpoint_start(own), &error));
    REQUIRE(host_holds_pattern(own->copy.target, own->copy.size_bytes, seed),
            "%s: the slot has the wrong bytes", what);
}

void check_registration(void)
{
    rig own = failpoint_make(settings.size_bytes, settings.size_bytes);
    cuda_unpin(own.pins);
    own.copy.target = gpu_slot(settings.size_bytes);
    const uint64_t start_ns = clock_ns();
    REQUIRE_OK(cuda_pin(own.copy.target, settings.size_bytes, settings.device, &own.pins, &error));
    const double took_ms = ms_since(start_ns);
    note("pinned a sealed memfd of %s in %.1f ms: %.3f s/GB", text_size(settings.size_bytes).text,
         took_ms, took_ms * 1e6 / (double)settings.size_bytes);
    failpoint_stage_pattern(&own, 1, "a sealed memfd");
}

void check_windows(void)
{
    rig own = failpoint_make(CUDA_WINDOW_BYTES + MIB, 2 * MIB);
    own.copy.target = (char *)own.copy.target + CUDA_WINDOW_BYTES - MIB;
    failpoint_stage_pattern(&own, 1, "a copy split at a window's edge");
    const cuda_status status = cuda->cudaMemcpyAsync(own.copy.target, own.memory, 2 * MIB,
                                                     CUDA_COPY_TO_HOST, own.copy.stream);
    note("split at the edge: right; in one piece: %s",
         cuda_forget(cuda, status) == CUDA_OK ? "accepted too" : "refused");
    REQUIRE_CUDA(cuda->cudaStreamSynchronize(own.copy.stream));
}

/* Queues slow work that ends by writing `value`, stages, and at once overwrites on `writer`. Gives
 * whether the slot holds `value` throughout. */
static bool race(const rig *own, int value, cuda_stream writer)
{
    const uint64_t size_bytes = own->copy.size_bytes;
    for (int left = 32; left >= 0; left--) {
        REQUIRE_CUDA(gpu.cudaMemsetAsync(own->memory, value + left, size_bytes, own->copy.stream));
    }
    if (writer != own->copy.stream) {
        REQUIRE_CUDA(cuda->cudaStreamSynchronize(own->copy.stream));
    }
    cuda_batch *batch = failpoint_start(own);
    REQUIRE_CUDA(gpu.cudaMemsetAsync(own->memory, 0, size_bytes, writer));
    REQUIRE_CUDA(cuda->cudaStreamSynchronize(writer));
    REQUIRE_OK(cuda_stage_finish(batch, &error));
    const char *slot = own->copy.target;
    return slot[0] == value && memcmp(slot, slot + 1, size_bytes - 1) == 0;
}

void check_ordering(void)
{
    rig own = failpoint_make(settings.size_bytes, settings.size_bytes);
    REQUIRE(race(&own, 1, own.copy.stream), "a stream's work was not ordered with the copy");
    cuda_stream other = own.copy.stream;
    own.copy.stream = NULL;
    REQUIRE(race(&own, 2, NULL), "the default stream's work was not ordered with the copy");
    note("overwritten on the tensor's stream straight after the save: right");
    note("overwritten on another stream with no fence: %s",
         race(&own, 3, other) ? "right by luck, so this check is inconclusive; raise --size"
                              : "wrong, as it must be");
}

static double time_small_copy(void *host, const void *memory, cuda_stream stream)
{
    const uint64_t start_ns = clock_ns();
    REQUIRE_CUDA(cuda->cudaMemcpyAsync(host, memory, 4, CUDA_COPY_TO_HOST, stream));
    REQUIRE_CUDA(cuda->cudaStreamSynchronize(stream));
    return ms_since(start_ns);
}

/* What `loss.item()` costs. On the tensor's own stream it waits for the whole copy by design; on
 * another it shows whether the two share a copy engine. */
void check_latency(void)
{
    const rig own = failpoint_make(settings.size_bytes, settings.size_bytes);
    cuda_stream streams[] = {own.copy.stream, gpu_stream()};
    char *host = gpu_alloc_pinned(8);
    char *loss = gpu_alloc(8);
    double idle_ms[ROUNDS];
    double busy_ms[2][ROUNDS];
    gpu_write_pattern(loss, 8, 1, streams[0]);
    for (int round = 0; round < ROUNDS; round++) {
        idle_ms[round] = time_small_copy(host, loss, streams[1]);
        for (int i = 0; i < 2; i++) {
            cuda_batch *batch = failpoint_start(&own);
            busy_ms[i][round] = time_small_copy(host, loss, streams[i]);
            REQUIRE_OK(cuda_stage_finish(batch, &error));
        }
    }
    REQUIRE(host_holds_pattern(own.copy.target, settings.size_bytes, 1), "the slot is wrong");
    note_times("4 bytes to the host, idle", idle_ms);
    note_times("during staging, on the tensor's stream", busy_ms[0]);
    note_times("during staging, on another stream", busy_ms[1]);
}

/* Several physical pieces behind one range of addresses, as PyTorch's expandable segments are. */
static void *map_pieces(uint64_t least_bytes)
{
    const gpu_allocation wanted = {.type = GPU_ALLOCATION_PINNED,
                                   .location_type = GPU_LOCATION_DEVICE,
                                   .device = settings.device};
    const gpu_access access = {GPU_LOCATION_DEVICE, settings.device, GPU_ACCESS_READ_WRITE};
    const struct CUmemAllocationProp_st *properties = (const void *)&wanted;
    size_t piece_bytes = 0;
    cuda_word base = 0;
    REQUIRE_CUDA(gpu.cuMemGetAllocationGranularity(&piece_bytes, properties, 0));
    const uint64_t size_bytes = size_round_up(least_bytes, piece_bytes);
    REQUIRE_CUDA(gpu.cuMemAddressReserve(&base, size_bytes, 0, 0, 0));
    for (uint64_t offset = 0; offset < size_bytes; offset += piece_bytes) {
        cuda_word piece = 0;
        REQUIRE_CUDA(gpu.cuMemCreate(&piece, piece_bytes, properties, 0));
        REQUIRE_CUDA(gpu.cuMemMap(base + offset, piece_bytes, 0, piece, 0));
    }
    REQUIRE_CUDA(gpu.cuMemSetAccess(base, size_bytes, (const void *)&access, 1));
    return (void *)(uintptr_t)base; /* NOLINT(performance-no-int-to-ptr): the driver's ABI */
}

void check_memory_kinds(void)
{
    static const char *const kinds[] = {"virtual memory (expandable segments)", "cudaMallocAsync",
                                        "managed memory"};
    const uint64_t size_bytes = 8 * MIB;
    rig own = failpoint_make(size_bytes, size_bytes);
    void *memories[] = {map_pieces(size_bytes), NULL, NULL};
    REQUIRE_CUDA(gpu.cudaMallocAsync(&memories[1], size_bytes, own.copy.stream));
    REQUIRE_CUDA(gpu.cudaMallocManaged(&memories[2], size_bytes, GPU_ATTACH_GLOBAL));
    for (unsigned i = 0; i < COUNT_OF(kinds); i++) {
        own.copy.name = kinds[i];
        own.copy.source = memories[i];
        gpu_write_pattern(memories[i], size_bytes, 10 + i, own.copy.stream);
        failpoint_stage_pattern(&own, 10 + i, kinds[i]);
        note("%s: right", kinds[i]);
    }
}

/* What the library's threads do: finish a save, and warm the other slot. */
static void *work_in_background(void *batch)
{
    cuda_pins *pins = NULL;
    cuda_context context = NULL;
    REQUIRE_OK(cuda_stage_finish(batch, &error));
    REQUIRE_OK(cuda_pin(gpu_slot(MIB), MIB, settings.device, &pins, &error));
    cuda_unpin(pins);
    REQUIRE_CUDA(gpu.cuCtxGetCurrent(&context));
    REQUIRE(context == NULL, "the background thread was left with a context");
    return NULL;
}

void check_capture(void)
{
    const rig own = failpoint_make(settings.size_bytes, settings.size_bytes);
    cuda_graph graph = NULL;
    pthread_t thread;
    cuda_batch *batch = failpoint_start(&own);
    REQUIRE_CUDA(gpu.cudaStreamBeginCapture(own.copy.stream, GPU_CAPTURE_MODE_GLOBAL));
    REQUIRE_CUDA(gpu.cudaMemsetAsync(own.memory, 0, settings.size_bytes, own.copy.stream));
    REQUIRE(cuda_stage_check(own.stager, &own.copy, 1, &error) == CKPTD_ERR_INVALID,
            "a save during capture was not refused");
    REQUIRE(pthread_create(&thread, NULL, work_in_background, batch) == 0, "no thread");
    pthread_join(thread, NULL);
    REQUIRE_CUDA(gpu.cudaStreamEndCapture(own.copy.stream, &graph));
    REQUIRE_CUDA(gpu.cudaGraphDestroy(graph));
    REQUIRE(host_holds_pattern(own.copy.target, settings.size_bytes, 1), "the slot is wrong");
    note("a global capture outlived a copy, a pin and a refused save");
}
