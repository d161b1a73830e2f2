/* How a manifest and an index check themselves. Both end in
 *
 *     ,"checksum":"<32 digits>"}\n
 *
 * where the digits are the hash of every byte of the file before that comma. */
#ifndef CKPTD_FORMAT_CHECKSUM_H
#define CKPTD_FORMAT_CHECKSUM_H

#include "common/codec/hash.h"
#include "common/util/json.h"

#define CHECKSUM_BYTES (sizeof ",\"checksum\":\"\"}\n" - 1 + HASH_HEX_LENGTH)

/* Like json_end, with the checksum as the object's last field. `before` has hashed the bytes of the
 * file that precede `text`, and is NULL if there are none. */
void checksum_end(json_out *out, const hash_stream *before, buffer *text);

/* Whether `tail`, the last CHECKSUM_BYTES of a file, is the checksum for the hash of all before
 * them.
 */
bool checksum_matches(const char *tail, hash128 hash);

/* What a manifest or an index records of another file. */
typedef struct file_record {
    uint64_t size_bytes;
    hash128 hash;
} file_record;

static inline bool file_record_equal(const file_record *a, const file_record *b)
{
    return a->size_bytes == b->size_bytes && hash_equal(a->hash, b->hash);
}

/* Reads "size" and "hash". */
file_record checksum_read_record(json_in *in, const cJSON *object);
hash128 checksum_read_hash(json_in *in, const cJSON *item, const char *key);

#endif
