/* The input is a safetensors file. It is read as it is, and again with its length made right. */
#include <stdlib.h>
#include <string.h>

#include "common/interop/safetensors_header.h"
#include "common/tensor/tensor.h"
#include "tests/fuzz/harness.h"

static void check_tensors(const safetensors_header *parsed, uint64_t data_bytes)
{
    uint64_t end = 0;
    for (size_t i = 0; i < parsed->tensors.count; i++) {
        const safetensors_item *item = &parsed->tensors.items[i];
        REQUIRE(item->dtype != CKPTD_BYTES && item->ndim <= CKPTD_MAX_DIMS);
        REQUIRE(item->size_bytes ==
                tensor_elements(item->shape, item->ndim) * ckptd_dtype_size(item->dtype));
        REQUIRE(item->offset == end && size_fits(end, item->size_bytes, data_bytes));
        end += item->size_bytes;
        for (size_t j = 0; j < i; j++) {
            REQUIRE(strcmp(item->name, parsed->tensors.items[j].name) != 0);
        }
    }
    REQUIRE(end == data_bytes);
}

/* The JSON is copied, so that a read past its end is seen. */
static bool parse(const uint8_t *json, size_t length, uint64_t data_bytes)
{
    char *text = malloc(size_max(length, 1));
    REQUIRE(text != NULL);
    memcpy(text, json, length);
    safetensors_header parsed;
    harness_mark_heap();
    const ckptd_code code =
        safetensors_parse_header(text, length, data_bytes, &parsed, &harness_error);
    REQUIRE(harness_heap_peak_bytes() <= harness_json_allowance(length) + 128 * KIB);
    free(text);
    if (code != CKPTD_OK) {
        harness_check_refusal(code);
        REQUIRE(code == CKPTD_ERR_DAMAGED || code == CKPTD_ERR_UNSUPPORTED ||
                code == CKPTD_ERR_LIMIT);
        return false;
    }
    check_tensors(&parsed, data_bytes);
    safetensors_free_header(&parsed);
    return true;
}

bool target_run(const uint8_t *data, size_t size)
{
    uint64_t length = 0;
    const ckptd_code code = safetensors_measure_header(data, size, &length, &harness_error);
    if (code != CKPTD_OK) {
        harness_check_refusal(code);
    }
    if (size <= SAFETENSORS_PREFIX_BYTES) {
        REQUIRE(code != CKPTD_OK);
        return false;
    }
    const uint8_t *json = data + SAFETENSORS_PREFIX_BYTES;
    const size_t rest = size - SAFETENSORS_PREFIX_BYTES;
    const uint8_t *brace = memrchr(json, '}', rest);
    if (brace != NULL) {
        const size_t right = (size_t)(brace - json) + 1;
        parse(json, right, rest - right);
    }
    REQUIRE(code != CKPTD_OK || length <= rest);
    return code == CKPTD_OK && parse(json, length, rest - length);
}

static void seed_with(const char *json, size_t data_bytes)
{
    const uint64_t length = strlen(json);
    buffer bytes = {0};
    buffer_append(&bytes, &length, sizeof length);
    buffer_printf(&bytes, "%s%*s", json, (int)data_bytes, "");
    REQUIRE(!bytes.failed);
    harness_seed(bytes.data, bytes.size);
    buffer_free(&bytes);
}

void target_prepare(void)
{
    seed_with("{}", 0);
    seed_with("{\"__metadata__\":{\"format\":\"pt\",\"head\":\"a\"},"
              "\"b\":{\"dtype\":\"F4\",\"shape\":[2,4],\"data_offsets\":[24,28]},"
              "\"a\":{\"dtype\":\"F32\",\"shape\":[2,3],\"data_offsets\":[0,24]},"
              "\"empty\":{\"dtype\":\"I64\",\"shape\":[0],\"data_offsets\":[24,24]},"
              "\"scalar\":{\"dtype\":\"BOOL\",\"shape\":[],\"data_offsets\":[28,29]}}  ",
              29);
}
