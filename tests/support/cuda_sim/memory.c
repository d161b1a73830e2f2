/* Device memory is a range of addresses that the host cannot touch, with its bytes kept
 * elsewhere. Registrations are only recorded. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/support/cuda_sim/state.h"

enum { GRANULE_BYTES = 2 << 20, HOST_MEMORY = 1 };

typedef struct region {
    struct region *next;
    char *base;
    size_t size_bytes;
    char *bytes; /* device memory only */
    int device;
    bool managed;
} region;

static region *allocations;
static region *registrations;
static atomic_uint pin_delay_ms;

static region *overlapping(region *list, const void *address, size_t size_bytes)
{
    const uintptr_t start = (uintptr_t)address;
    for (; list != NULL; list = list->next) {
        const uintptr_t base = (uintptr_t)list->base;
        if (start < base + list->size_bytes && base < start + size_bytes) {
            break;
        }
    }
    return list;
}

static bool contains(const region *area, const void *address, size_t size_bytes)
{
    const uintptr_t offset = (uintptr_t)address - (uintptr_t)area->base;
    return offset <= area->size_bytes && size_bytes <= area->size_bytes - offset;
}

static region *add(region **list, void *base, size_t size_bytes)
{
    region *area = sim_zeroed(sizeof *area);
    *area = (region){.next = *list, .base = base, .size_bytes = size_bytes};
    *list = area;
    return area;
}

static region *take(region **list, const void *base)
{
    while (*list != NULL && (*list)->base != base) {
        list = &(*list)->next;
    }
    region *area = *list;
    if (area != NULL) {
        *list = area->next;
    }
    return area;
}

char *sim_device_bytes(const void *address, size_t size_bytes)
{
    const region *area = overlapping(allocations, address, 1);
    if (area == NULL || !contains(area, address, size_bytes)) {
        return NULL;
    }
    return area->bytes + ((const char *)address - area->base);
}

cuda_status sim_host_range(const void *address, size_t size_bytes, bool *pinned)
{
    const region *area = overlapping(registrations, address, size_bytes);
    *pinned = area != NULL;
    const bool torn = area != NULL && !contains(area, address, size_bytes);
    return torn || overlapping(allocations, address, size_bytes) ? SIM_INVALID_VALUE : CUDA_OK;
}

static cuda_status allocate(void **memory, size_t size_bytes, int device, bool managed)
{
    *memory = mmap(NULL, size_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*memory == MAP_FAILED) {
        return SIM_NO_MEMORY;
    }
    region *area = add(&allocations, *memory, size_bytes);
    area->bytes = sim_zeroed(size_bytes);
    area->device = device;
    area->managed = managed;
    return CUDA_OK;
}

static cuda_status release(void *memory)
{
    region *area = take(&allocations, memory);
    if (area == NULL) {
        return SIM_INVALID_VALUE;
    }
    sim_require(!sim_queued_within(area->bytes, area->size_bytes), "memory in use is not freed");
    munmap(area->base, area->size_bytes);
    free(area->bytes);
    free(area);
    return CUDA_OK;
}

cuda_status cudaMalloc(void **memory, size_t size_bytes)
{
    SIM_CALL(SIM_UNSAFE, allocate(memory, size_bytes, sim_current_device(), false));
}

cuda_status cudaMallocAsync(void **memory, size_t size_bytes, cuda_stream stream)
{
    (void)stream;
    SIM_CALL(SIM_IN_CONTEXT, allocate(memory, size_bytes, sim_current_device(), false));
}

cuda_status cudaMallocManaged(void **memory, size_t size_bytes, unsigned flags)
{
    (void)flags;
    SIM_CALL(SIM_UNSAFE, allocate(memory, size_bytes, sim_current_device(), true));
}

cuda_status cudaFree(void *memory)
{
    SIM_CALL(SIM_UNSAFE, release(memory));
}

static cuda_status pin(void *base, size_t size_bytes)
{
    if (base == NULL || size_bytes == 0) {
        return SIM_INVALID_VALUE;
    }
    if (overlapping(registrations, base, size_bytes) != NULL) {
        return SIM_ALREADY_REGISTERED;
    }
    add(&registrations, base, size_bytes);
    sim.counts[CUDA_SIM_REGISTRATIONS]++;
    sim.counts[CUDA_SIM_PINNED_BYTES] += size_bytes;
    return CUDA_OK;
}

static cuda_status unpin(void *base)
{
    region *area = take(&registrations, base);
    if (area == NULL) {
        return SIM_NOT_REGISTERED;
    }
    sim_require(!sim_queued_within(base, area->size_bytes), "memory in use is not unpinned");
    sim_require(msync(base, area->size_bytes, MS_ASYNC) == 0, "unpin comes before munmap");
    sim.counts[CUDA_SIM_PINNED_BYTES] -= area->size_bytes;
    free(area);
    return CUDA_OK;
}

void cuda_sim_slow_pinning(unsigned delay_ms)
{
    pin_delay_ms = delay_ms;
}

cuda_status cudaHostRegister(void *base, size_t size_bytes, unsigned flags)
{
    sim_require(flags == CUDA_REGISTER_PORTABLE, "registrations are portable");
    usleep(pin_delay_ms * 1000);
    SIM_CALL(SIM_UNSAFE, pin(base, size_bytes));
}

cuda_status cudaHostUnregister(void *base)
{
    SIM_CALL(SIM_UNSAFE, unpin(base));
}

static cuda_status allocate_host(void **memory, size_t size_bytes)
{
    *memory = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return *memory == MAP_FAILED ? SIM_NO_MEMORY : pin(*memory, size_bytes);
}

static cuda_status release_host(void *memory)
{
    const region *area = overlapping(registrations, memory, 1);
    const size_t size_bytes = area != NULL ? area->size_bytes : 0;
    const cuda_status status = unpin(memory);
    if (status == CUDA_OK) {
        munmap(memory, size_bytes);
    }
    return status;
}

cuda_status cudaMallocHost(void **memory, size_t size_bytes)
{
    SIM_CALL(SIM_UNSAFE, allocate_host(memory, size_bytes));
}

cuda_status cudaFreeHost(void *memory)
{
    SIM_CALL(SIM_UNSAFE, release_host(memory));
}

static void *pointer_of(cuda_word address)
{
    return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr): the driver's ABI */
}

static cuda_status describe(unsigned count, const unsigned *keys, void **values, const void *memory)
{
    const region *area = overlapping(allocations, memory, 1);
    const unsigned host_type = overlapping(registrations, memory, 1) != NULL ? HOST_MEMORY : 0;
    for (unsigned i = 0; i < count; i++) {
        if (keys[i] == CUDA_POINTER_MEMORY_TYPE) {
            *(unsigned *)values[i] = area != NULL ? CUDA_MEMORY_DEVICE : host_type;
        } else if (keys[i] == CUDA_POINTER_IS_MANAGED) {
            *(bool *)values[i] = area != NULL && area->managed;
        } else if (keys[i] == CUDA_POINTER_DEVICE) {
            *(int *)values[i] = area != NULL ? area->device : -2;
        } else {
            return SIM_INVALID_VALUE;
        }
    }
    return CUDA_OK;
}

cuda_status cuPointerGetAttributes(unsigned count, unsigned *keys, void **values, cuda_word address)
{
    SIM_CALL(SIM_ANYWHERE, describe(count, keys, values, pointer_of(address)));
}

/* Virtual memory management, as far as a caller can tell: a reservation is one allocation, which
 * belongs to no device until pieces are mapped into it. A piece's handle is its device plus one. */

cuda_status cuMemGetAllocationGranularity(size_t *size_bytes,
                                          const struct CUmemAllocationProp_st *properties,
                                          unsigned option)
{
    *size_bytes = GRANULE_BYTES;
    SIM_CALL(SIM_ANYWHERE, properties != NULL && option <= 1 ? CUDA_OK : SIM_INVALID_VALUE);
}

static cuda_status reserve(cuda_word *address, size_t size_bytes)
{
    void *memory = NULL;
    const cuda_status status = allocate(&memory, size_bytes, -1, false);
    *address = (uintptr_t)memory;
    return status;
}

cuda_status cuMemAddressReserve(cuda_word *address, size_t size_bytes, size_t alignment,
                                cuda_word hint, cuda_word flags)
{
    const bool valid = size_bytes % GRANULE_BYTES == 0 && (alignment | hint | flags) == 0;
    SIM_CALL(SIM_ANYWHERE, valid ? reserve(address, size_bytes) : SIM_INVALID_VALUE);
}

cuda_status cuMemCreate(cuda_word *handle, size_t size_bytes,
                        const struct CUmemAllocationProp_st *properties, cuda_word flags)
{
    const gpu_allocation *wanted = (const gpu_allocation *)properties;
    const bool valid = size_bytes % GRANULE_BYTES == 0 && flags == 0 &&
                       wanted->type == GPU_ALLOCATION_PINNED &&
                       wanted->location_type == GPU_LOCATION_DEVICE;
    *handle = (cuda_word)wanted->device + 1;
    SIM_CALL(SIM_ANYWHERE, valid ? CUDA_OK : SIM_INVALID_VALUE);
}

static cuda_status assign(cuda_word address, size_t size_bytes, int device)
{
    region *area = overlapping(allocations, pointer_of(address), 1);
    if (area == NULL || !contains(area, pointer_of(address), size_bytes)) {
        return SIM_INVALID_VALUE;
    }
    area->device = device;
    return CUDA_OK;
}

cuda_status cuMemMap(cuda_word address, size_t size_bytes, size_t offset, cuda_word handle,
                     cuda_word flags)
{
    SIM_CALL(SIM_ANYWHERE, (offset | flags) == 0 ? assign(address, size_bytes, (int)handle - 1)
                                                 : SIM_INVALID_VALUE);
}

cuda_status cuMemSetAccess(cuda_word address, size_t size_bytes,
                           const struct CUmemAccessDesc_st *access, size_t count)
{
    const gpu_access *wanted = (const gpu_access *)access;
    SIM_CALL(SIM_ANYWHERE, count == 1 && wanted->flags == GPU_ACCESS_READ_WRITE
                               ? assign(address, size_bytes, wanted->device)
                               : SIM_INVALID_VALUE);
}

void *cuda_sim_alloc(int device, size_t size_bytes)
{
    void *memory = NULL;
    sim_lock();
    sim_create_context(device);
    sim_require(allocate(&memory, size_bytes, device, false) == CUDA_OK, "the size can be mapped");
    sim_unlock();
    return memory;
}

static char *required_bytes(const void *address, size_t size_bytes)
{
    char *bytes = sim_device_bytes(address, size_bytes);
    sim_require(bytes != NULL, "the range is device memory");
    return bytes;
}

void cuda_sim_write(void *target, const void *source, size_t size_bytes)
{
    sim_lock();
    memcpy(required_bytes(target, size_bytes), source, size_bytes);
    sim_unlock();
}

void cuda_sim_read(void *target, const void *source, size_t size_bytes)
{
    sim_lock();
    memcpy(target, required_bytes(source, size_bytes), size_bytes);
    sim_unlock();
}
