#include "common/reader/slabs.h"

#include <stdlib.h>
#include <string.h>

#include "common/codec/chunk.h"
#include "common/tensor/strided.h"
#include "common/util/buffer.h"

/* Every slab of a transposed matrix needs all of its chunks. So the buffer grows with the largest
 * tensor, and no chunk is decoded more than a few times. */
#define MIN_BUFFER_BYTES (32 * MIB)
enum { SLABS_OF_LARGEST = 4 };

typedef struct destination {
    int device;
    char *address;
} destination;

/* The slabs that are read with one call. */
typedef struct slab_batch {
    slabs_fetch fetch;
    void *context;
    const device_upload *upload;
    char *buffer;
    uint64_t buffer_bytes;
    uint64_t used_bytes;
    ARRAY(ckptd_tensor) slabs;
    ARRAY(destination) destinations;
    arena numbers;
} slab_batch;

bool slabs_are_needed(const ckptd_tensor *tensor)
{
    strided layout;
    return tensor->memory == CKPTD_CUDA && strided_of(tensor, &layout);
}

ckptd_code slabs_upload(const device_upload *upload, const ckptd_tensor *slab, int device,
                        char *address, ckptd_error *error)
{
    for (uint64_t done = 0; done < slab->size_bytes; done += CHUNK_BYTES) {
        const size_t size_bytes = size_min(slab->size_bytes - done, CHUNK_BYTES);
        void *pinned = NULL;
        TRY(upload->buffer(upload->context, 0, size_bytes, &pinned, error));
        memcpy(pinned, (const char *)slab->data + done, size_bytes);
        TRY(upload->send(upload->context, 0, device, address + done, pinned, size_bytes, error));
    }
    return CKPTD_OK;
}

static ckptd_code flush(slab_batch *self, ckptd_error *error)
{
    TRY(self->fetch(self->context, self->slabs.items, self->slabs.count, error));
    for (size_t i = 0; i < self->slabs.count; i++) {
        const destination to = self->destinations.items[i];
        TRY(slabs_upload(self->upload, &self->slabs.items[i], to.device, to.address, error));
    }
    self->slabs.count = self->destinations.count = 0;
    self->used_bytes = 0;
    return CKPTD_OK;
}

/* The largest slab of at most limit_bytes that starts at byte `start` of the tensor's memory.
 * `numbers` has room for its offset and extent. */
static ckptd_tensor cut_slab(const ckptd_tensor *tensor, uint64_t start, uint64_t limit_bytes,
                             uint64_t *numbers)
{
    const bool is_box = tensor->part == CKPTD_BOX;
    ckptd_tensor slab = {.struct_size = sizeof slab,
                         .name = tensor->name,
                         .dtype = tensor->dtype,
                         .ndim = tensor->ndim,
                         .shape = tensor->shape,
                         .size_bytes = ckptd_dtype_size(tensor->dtype),
                         .part = CKPTD_BOX,
                         .part_offset = numbers,
                         .part_extent = numbers + tensor->ndim,
                         .axis_order = tensor->axis_order};
    uint64_t position = start / slab.size_bytes;
    bool may_grow = true; /* it has all of the axes that lie further in */
    for (uint32_t i = tensor->ndim; i-- > 0;) {
        const uint32_t dim = tensor->axis_order[i];
        const uint64_t all = is_box ? tensor->part_extent[dim] : tensor->shape[dim];
        const uint64_t index = position % all;
        const uint64_t extent = may_grow ? size_min(all - index, limit_bytes / slab.size_bytes) : 1;
        numbers[dim] = index + (is_box ? tensor->part_offset[dim] : 0);
        numbers[tensor->ndim + dim] = extent;
        slab.size_bytes *= extent;
        may_grow = may_grow && extent == all;
        position /= all;
    }
    return slab;
}

static ckptd_code add_tensor(slab_batch *self, const ckptd_tensor *tensor, ckptd_error *error)
{
    for (uint64_t start = 0; start < tensor->size_bytes;) {
        uint64_t *numbers = arena_alloc(&self->numbers, 2 * sizeof *numbers * tensor->ndim);
        if (numbers == NULL) {
            return error_no_memory(error);
        }
        ckptd_tensor slab = cut_slab(tensor, start, self->buffer_bytes, numbers);
        if (!size_fits(self->used_bytes, slab.size_bytes, self->buffer_bytes) ||
            self->slabs.count == CKPTD_MAX_TENSORS) {
            TRY(flush(self, error));
        }
        slab.data = self->buffer + self->used_bytes;
        const destination to = {tensor->device, (char *)tensor->data + start};
        if (!array_push(&self->slabs, slab) || !array_push(&self->destinations, to)) {
            return error_no_memory(error);
        }
        self->used_bytes += slab.size_bytes;
        start += slab.size_bytes;
    }
    return CKPTD_OK;
}

static ckptd_code read_all(slab_batch *self, const ckptd_tensor *tensors, size_t count,
                           ckptd_error *error)
{
    for (size_t i = 0; i < count; i++) {
        if (slabs_are_needed(&tensors[i])) {
            TRY(add_tensor(self, &tensors[i], error));
        }
    }
    return flush(self, error);
}

ckptd_code slabs_read(const ckptd_tensor *tensors, size_t count, slabs_fetch fetch, void *context,
                      const device_upload *upload, ckptd_error *error)
{
    uint64_t largest_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        if (slabs_are_needed(&tensors[i])) {
            largest_bytes = size_max(largest_bytes, tensors[i].size_bytes);
        }
    }
    if (largest_bytes == 0) {
        return CKPTD_OK;
    }
    slab_batch self = {.fetch = fetch, .context = context, .upload = upload};
    self.buffer_bytes = size_max(largest_bytes / SLABS_OF_LARGEST, MIN_BUFFER_BYTES);
    self.buffer = malloc(self.buffer_bytes);
    if (self.buffer == NULL) {
        return error_no_memory(error);
    }
    const ckptd_code code = read_all(&self, tensors, count, error);
    arena_free(&self.numbers);
    free(self.destinations.items);
    free(self.slabs.items);
    free(self.buffer);
    return code;
}
