#include <criterion/criterion.h>
#include <string.h>

#include "common/codec/copy.h"
#include "common/util/size.h"
#include "tests/unit/common/codec/kernel_check.h"
#include "tests/unit/common/codec/noise.h"

static void check_set(const char *name)
{
    const kernels *set = kernels_all;
    while (set < kernels_all + kernels_count && strcmp(set->name, name) != 0) {
        set++;
    }
    if (set == kernels_all + kernels_count || !set->is_supported()) {
        cr_skip_test("this CPU has no %s", name);
    }
    cr_expect(kernel_check_hash(set));
    cr_expect(kernel_check_planes(set));
    cr_expect(kernel_check_copy(set));
    cr_expect(kernel_check_huffman(set));
    cr_expect(kernel_check_nan(set));
}

Test(kernels, portable_matches_the_definitions)
{
    check_set("portable");
}

Test(kernels, avx2_matches_the_definitions)
{
    check_set("avx2");
}

Test(kernels, avx512_matches_the_definitions)
{
    check_set("avx512");
}

Test(kernels, the_widest_set_that_the_cpu_has_is_used)
{
#ifdef __x86_64__
    const char *narrow = __builtin_cpu_supports("avx2") ? "avx2" : "portable";
    cr_assert_str_eq(kernels_best()->name,
                     __builtin_cpu_supports("avx512vbmi") ? "avx512" : narrow);
#else
    cr_assert_str_eq(kernels_best()->name, "portable");
#endif
}

Test(copy, copies_small_and_large_sizes_exactly)
{
    static uint8_t source[MIB], target[MIB];
    noise_fill(source, MIB, 1);
    copy_streaming(NULL, NULL, 0);
    for (size_t size = 1; size < MIB - 8; size = size * 3 + 1) {
        memset(target, 0, MIB);
        copy_streaming(target + 3, source + 5, size);
        cr_assert(memcmp(target + 3, source + 5, size) == 0, "size %zu", size);
        cr_assert(target[2] == 0 && target[3 + size] == 0, "size %zu", size);
        memset(target, 0, MIB);
        const hash128 hash = copy_and_hash(target + 3, source + 5, size);
        cr_assert(hash_equal(hash, hash_bytes(source + 5, size)), "size %zu", size);
        cr_assert(memcmp(target + 3, source + 5, size) == 0, "size %zu", size);
        cr_assert(target[2] == 0 && target[3 + size] == 0, "size %zu", size);
    }
}

Test(hash, a_stream_can_be_copied_and_continued)
{
    uint8_t data[3000];
    noise_fill(data, sizeof(data), 1);
    hash_stream first;
    hash_start(&first);
    hash_update(&first, NULL, 0);
    hash_update(&first, data, 1100);
    cr_assert(hash_equal(hash_digest(&first), hash_bytes(data, 1100)));
    hash_stream second = first;
    memset(&first, 0xff, sizeof(first));
    hash_update(&second, data + 1100, sizeof(data) - 1100);
    cr_assert(hash_equal(hash_digest(&second), hash_bytes(data, sizeof(data))));
}

Test(hash, text_is_what_xxhsum_prints)
{
    const hash_text empty = hash_to_text(hash_bytes(NULL, 0));
    cr_assert_str_eq(empty.text, "99aa06d3014798d86001c324468d497f");
    const hash_text padded = hash_to_text((hash128){.high = 1, .low = 0xf2});
    cr_assert_str_eq(padded.text, "000000000000000100000000000000f2");
    hash128 parsed;
    cr_assert(hash_from_text(empty.text, &parsed));
    cr_assert(hash_equal(parsed, hash_bytes(NULL, 0)));
}

Test(hash, other_text_is_refused)
{
    static const char *const texts[] = {
        "",
        "99aa06d3014798d86001c324468d497",
        "99aa06d3014798d86001c324468d497f0",
        "99AA06D3014798D86001C324468D497F",
        "0xaa06d3014798d86001c324468d497f",
        " 9aa06d3014798d86001c324468d497f",
        "99aa06d3014798d86001c324468d497g",
    };
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        hash128 parsed;
        cr_expect_not(hash_from_text(texts[i], &parsed), "%s", texts[i]);
    }
}
