#include "common/format/checksum.h"

#include <stdio.h>
#include <string.h>

#define TRAILER_FORMAT ",\"checksum\":\"%s\"}\n"

void checksum_end(json_out *out, const hash_stream *before, buffer *text)
{
    json_end(out, text);
    if (text->failed) {
        return;
    }
    text->size -= strlen("}\n");
    hash_stream stream;
    if (before == NULL) {
        hash_start(&stream);
    } else {
        stream = *before;
    }
    hash_update(&stream, text->data, text->size);
    buffer_printf(text, TRAILER_FORMAT, hash_to_text(hash_digest(&stream)).text);
}

bool checksum_matches(const char *tail, hash128 hash)
{
    char expected[CHECKSUM_BYTES + 1];
    snprintf(expected, sizeof expected, TRAILER_FORMAT, hash_to_text(hash).text);
    return memcmp(tail, expected, CHECKSUM_BYTES) == 0;
}

hash128 checksum_read_hash(json_in *in, const cJSON *item, const char *key)
{
    hash128 hash = {0};
    if (!cJSON_IsString(item) || !hash_from_text(item->valuestring, &hash)) {
        json_reject(in, key, "a hash of 32 hexadecimal digits");
    }
    return hash;
}

file_record checksum_read_record(json_in *in, const cJSON *object)
{
    const uint64_t size_bytes = json_count(in, object, "size");
    return (file_record){size_bytes, checksum_read_hash(in, json_find(object, "hash"), "hash")};
}
