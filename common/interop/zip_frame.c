/* The records are those of PKWARE's APPNOTE, 4.3. Members are stored, and start at multiples of 64
 * bytes so that torch can map them. Each one's CRC follows its data, in a data descriptor.
 *
 * A lone file's index lies between the last member and the central directory, where zip readers
 * do not look, and an extra field of the first member says where. A tool that repacks the members
 * drops both. */
#include "common/interop/zip_frame.h"

#include <endian.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/format/stock_file.h"
#include "common/util/size.h"

#define FOLDER "archive/"

enum {
    LOCAL_HEADER = 0x04034b50,
    DATA_DESCRIPTOR = 0x08074b50,
    CENTRAL_HEADER = 0x02014b50,
    ZIP64_END = 0x06064b50,
    ZIP64_LOCATOR = 0x07064b50,
    END = 0x06054b50,

    LOCAL_HEADER_BYTES = 30,
    ZIP64_END_BYTES = 44, /* after its own size */
    EXTRA_HEADER_BYTES = 4,
    EXTRA_ZIP64 = 0x0001,
    EXTRA_PADDING = 0x4246, /* "FB", as in torch's own files */
    EXTRA_INDEX = 0x6b63,   /* "ck" */
    TWO_NUMBERS_BYTES = 16,

    VERSION = 45,      /* 4.5, for ZIP64 */
    FLAGS = 0x0808,    /* a data descriptor follows, and names are UTF-8 */
    FIRST_DATE = 0x21, /* 1980-01-01 */
    ALIGNMENT = 64
};

typedef struct member_name {
    char text[sizeof FOLDER + CKPTD_MAX_NAME_BYTES];
    size_t length;
} member_name;

static void name_member(const stock_frame *self, const ckptd_tensor *tensor, member_name *name)
{
    if (tensor->dtype == CKPTD_BYTES) {
        snprintf(name->text, sizeof name->text, FOLDER "%s",
                 tensor->name + strlen(STOCK_FILE_MEMBER_PREFIX));
    } else {
        snprintf(name->text, sizeof name->text, FOLDER "data/%" PRIu64, self->storage_count);
    }
    name->length = strlen(name->text);
}

static void put(buffer *out, size_t size_bytes, uint64_t number)
{
    const uint64_t little = htole64(number);
    buffer_append(out, &little, size_bytes);
}

static bool needs_zip64(uint64_t number)
{
    return number >= UINT32_MAX;
}

static void put_extra(buffer *out, unsigned id, uint64_t first, uint64_t second)
{
    put(out, 2, id);
    put(out, 2, TWO_NUMBERS_BYTES);
    put(out, 8, first);
    put(out, 8, second);
}

/* The fields that both headers of a member have. */
static void put_common(buffer *out, uint32_t crc, uint64_t size_bytes, size_t name_bytes,
                       size_t extra_bytes)
{
    put(out, 2, VERSION);
    put(out, 2, FLAGS);
    put(out, 4, 0); /* stored, at midnight */
    put(out, 2, FIRST_DATE);
    put(out, 4, crc);
    put(out, 4, size_min(size_bytes, UINT32_MAX));
    put(out, 4, size_min(size_bytes, UINT32_MAX));
    put(out, 2, name_bytes);
    put(out, 2, extra_bytes);
}

void zip_frame_before(stock_frame *self, const ckptd_tensor *tensor, buffer *out)
{
    member_name name;
    name_member(self, tensor, &name);
    const bool has_mark = self->member_count == 0 && self->index_bytes > 0;
    const bool is_large = needs_zip64(tensor->size_bytes);
    const size_t extra_bytes =
        (size_t)(has_mark + is_large) * (EXTRA_HEADER_BYTES + TWO_NUMBERS_BYTES) +
        EXTRA_HEADER_BYTES;
    const uint64_t end = self->offset + LOCAL_HEADER_BYTES + name.length + extra_bytes;
    const size_t padding_bytes = size_round_up(end, ALIGNMENT) - end;

    self->member_offset = self->offset;
    put(out, 4, LOCAL_HEADER);
    put_common(out, 0, is_large ? UINT32_MAX : 0, name.length, extra_bytes + padding_bytes);
    buffer_append(out, name.text, name.length);
    if (has_mark) {
        put_extra(out, EXTRA_INDEX, self->index_offset, self->index_bytes);
    }
    if (is_large) {
        put_extra(out, EXTRA_ZIP64, 0, 0);
    }
    put(out, 2, EXTRA_PADDING);
    put(out, 2, padding_bytes);
    buffer_append_repeated(out, 'Z', padding_bytes);
}

static void add_to_directory(stock_frame *self, const ckptd_tensor *tensor, uint32_t crc)
{
    member_name name;
    name_member(self, tensor, &name);
    buffer *out = &self->directory;
    const bool is_large = needs_zip64(tensor->size_bytes);
    const bool is_far = needs_zip64(self->member_offset);
    const size_t zip64_bytes = (size_t)(2 * is_large + is_far) * sizeof(uint64_t);

    put(out, 4, CENTRAL_HEADER);
    put(out, 2, VERSION);
    put_common(out, crc, tensor->size_bytes, name.length,
               zip64_bytes > 0 ? EXTRA_HEADER_BYTES + zip64_bytes : 0);
    buffer_append_repeated(out, '\0', 10); /* no comment, disk 0, and no attributes */
    put(out, 4, size_min(self->member_offset, UINT32_MAX));
    buffer_append(out, name.text, name.length);
    if (zip64_bytes > 0) {
        put(out, 2, EXTRA_ZIP64);
        put(out, 2, zip64_bytes);
    }
    if (is_large) {
        put(out, 8, tensor->size_bytes);
        put(out, 8, tensor->size_bytes);
    }
    if (is_far) {
        put(out, 8, self->member_offset);
    }
}

void zip_frame_after(stock_frame *self, const ckptd_tensor *tensor, uint32_t crc, buffer *out)
{
    const size_t number_bytes = needs_zip64(tensor->size_bytes) ? 8 : 4;
    put(out, 4, DATA_DESCRIPTOR);
    put(out, 4, crc);
    put(out, number_bytes, tensor->size_bytes);
    put(out, number_bytes, tensor->size_bytes);
    add_to_directory(self, tensor, crc);
    self->member_count++;
    self->storage_count += tensor->dtype != CKPTD_BYTES;
}

void zip_frame_tail(stock_frame *self, buffer *out)
{
    const uint64_t directory_offset = self->offset + self->index_bytes;
    const uint64_t directory_bytes = self->directory.size;
    self->index_offset = self->offset;
    buffer_append_repeated(out, ' ', self->index_bytes);
    out->failed |= self->directory.failed;
    buffer_append(out, self->directory.data, directory_bytes);

    put(out, 4, ZIP64_END);
    put(out, 8, ZIP64_END_BYTES);
    put(out, 2, VERSION);
    put(out, 2, VERSION);
    put(out, 8, 0); /* disk 0, twice */
    put(out, 8, self->member_count);
    put(out, 8, self->member_count);
    put(out, 8, directory_bytes);
    put(out, 8, directory_offset);

    put(out, 4, ZIP64_LOCATOR);
    put(out, 4, 0);
    put(out, 8, directory_offset + directory_bytes);
    put(out, 4, 1); /* disks */

    put(out, 4, END);
    put(out, 4, 0);
    put(out, 2, size_min(self->member_count, UINT16_MAX));
    put(out, 2, size_min(self->member_count, UINT16_MAX));
    put(out, 4, size_min(directory_bytes, UINT32_MAX));
    put(out, 4, size_min(directory_offset, UINT32_MAX));
    put(out, 2, 0); /* no comment */
}

static uint64_t get(const char *bytes, size_t size_bytes)
{
    uint64_t little = 0;
    memcpy(&little, bytes, size_bytes);
    return le64toh(little);
}

stock_mark zip_frame_read_mark(const char *start)
{
    static const char name[] = FOLDER "data.pkl";
    const char *extra = start + LOCAL_HEADER_BYTES + strlen(name);
    if (memcmp(start + LOCAL_HEADER_BYTES, name, strlen(name)) != 0 ||
        get(extra, 2) != EXTRA_INDEX || get(extra + 2, 2) != TWO_NUMBERS_BYTES) {
        return (stock_mark){0};
    }
    const char *numbers = extra + EXTRA_HEADER_BYTES;
    return (stock_mark){CKPTD_TORCH_ZIP, get(numbers, 8), get(numbers + 8, 8)};
}
