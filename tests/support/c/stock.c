#include "tests/support/c/stock.h"

#include "common/interop/key_path.h"

enum { MAX_TENSORS = 16 };

ckptd *stock_open(void)
{
    const ckptd_options options = job_options();
    ckptd *handle = NULL;
    MUST(ckptd_open_files("files", &options, &handle, &fixture_error));
    return handle;
}

ckptd_code stock_save(ckptd *handle, ckptd_stock_file target, const ckptd_tensor *tensors,
                      size_t count, ckptd_ticket *ticket)
{
    static char pickle[] = "\x80\x02N.";
    static const uint64_t pickle_bytes = sizeof pickle - 1;
    ckptd_tensor entries[1 + MAX_TENSORS] = {{.struct_size = sizeof(ckptd_tensor),
                                              .name = "%zip/data.pkl",
                                              .ndim = 1,
                                              .shape = &pickle_bytes,
                                              .data = pickle,
                                              .size_bytes = pickle_bytes}};
    cr_assert_leq(count, MAX_TENSORS);
    const bool is_zip = strstr(target.path, ".pt") != NULL;
    memcpy(entries + is_zip, tensors, count * sizeof *tensors);
    target.struct_size = sizeof target;
    target.format = is_zip ? CKPTD_TORCH_ZIP : CKPTD_SAFETENSORS;
    return ckptd_save_file(handle, &target, entries, is_zip + count, ticket, &fixture_error);
}

void stock_read(const char *path, const char *key, const ckptd_tensor *tensors, size_t count)
{
    ckptd_tensor wanted[MAX_TENSORS];
    arena names = {0};
    cr_assert_leq(count, MAX_TENSORS);
    for (size_t i = 0; i < count; i++) {
        wanted[i] = tensors[i];
        wanted[i].name = key_join(&names, key != NULL ? key : "", tensors[i].name);
    }
    ckptd_reader *reader = NULL;
    MUST(ckptd_reader_open(path, NULL, &reader, &fixture_error));
    MUST(ckptd_reader_verify(reader, &fixture_error));
    MUST(ckptd_reader_read(reader, wanted, count, &fixture_error));
    ckptd_reader_close(reader);
    arena_free(&names);
}

void stock_expect(const char *path, const char *key, const test_state *state, int64_t seed)
{
    state_fill(state, -1);
    stock_read(path, key, state->items, state->count);
    cr_assert(state_holds(state, seed), "%s has other bytes than those of %d", path, (int)seed);
}
