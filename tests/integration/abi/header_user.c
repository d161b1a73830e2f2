/* A user of the shared library, compiled as strict C and as C++. */
#include <ckptd.h>

#include <string.h>

int main(void)
{
    const ckptd_options options = CKPTD_OPTIONS_INIT;
    const ckptd_tensor tensor = CKPTD_TENSOR_INIT;
    const ckptd_save_options saving = CKPTD_SAVE_OPTIONS_INIT;
    const ckptd_read_options reading = CKPTD_READ_OPTIONS_INIT;
    const ckptd_stats stats = CKPTD_STATS_INIT;
    const int sized = options.struct_size == sizeof options &&
                      tensor.struct_size == sizeof tensor && saving.struct_size == sizeof saving &&
                      reading.struct_size == sizeof reading && stats.struct_size == sizeof stats;
    const int zeroed = options.epoch == 0 && tensor.part_extent == NULL;
    return sized && zeroed && strcmp(ckptd_version(), CKPTD_VERSION) == 0 ? 0 : 1;
}
