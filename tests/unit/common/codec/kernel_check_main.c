/* The program that check_aarch64.sh builds. */
#include "tests/unit/common/codec/kernel_check.h"

int main(void)
{
    const kernels *set = kernels_best();
    return !(kernel_check_hash(set) && kernel_check_planes(set) && kernel_check_copy(set) &&
             kernel_check_huffman(set) && kernel_check_nan(set));
}
