/* The input is a manifest. It is read as it is, and again with its checksum made right. */
#include <stdlib.h>
#include <string.h>

#include "common/format/manifest.h"
#include "common/format/names.h"
#include "common/store/posix.h"
#include "tests/fuzz/example.h"
#include "tests/fuzz/harness.h"

static bool parse(const char *text, size_t size)
{
    manifest parsed;
    harness_mark_heap();
    const ckptd_code code = manifest_parse(text, size, &parsed, &harness_error);
    REQUIRE(harness_heap_peak_bytes() <= harness_json_allowance(size));
    if (code != CKPTD_OK) {
        harness_check_refusal(code);
        REQUIRE(code == CKPTD_ERR_DAMAGED || code == CKPTD_ERR_UNSUPPORTED);
        return false;
    }
    example_check_meta(&parsed.meta);
    REQUIRE(parsed.meta.ranks >= 1 && parsed.meta.ranks <= size / HASH_HEX_LENGTH);
    for (uint32_t rank = 0; rank < parsed.meta.ranks; rank++) {
        REQUIRE(parsed.indexes[rank].size_bytes < COUNT_LIMIT);
    }
    manifest_free(&parsed);
    return true;
}

bool target_run(const uint8_t *data, size_t size)
{
    char *fixed = harness_fix_checksum(data, size);
    const bool accepted = parse(fixed, size);
    if (memcmp(fixed, data, size) != 0) {
        REQUIRE(!parse((const char *)data, size));
    }
    free(fixed);
    return accepted;
}

static void seed_with(const manifest *root)
{
    MUST(manifest_publish(&harness_folder, root, &harness_error));
    buffer text = harness_read(NAME_MANIFEST);
    harness_seed(text.data, text.size);
    buffer_free(&text);
}

void target_prepare(void)
{
    for (int full = 0; full < 2; full++) {
        const save_meta meta = example_meta(full);
        example_write_part(&meta);
        manifest gathered;
        MUST(manifest_gather(posix_store(&harness_folder), &gathered, &harness_error));
        seed_with(&gathered);
        gathered.indexes = (file_record[]){gathered.indexes[0], gathered.indexes[0]};
        gathered.meta.ranks = 2;
        seed_with(&gathered);
        manifest_free(&gathered);
    }
}
