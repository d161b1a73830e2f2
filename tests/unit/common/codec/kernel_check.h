/* Checks one set of kernels against the definitions of what they compute. It needs no test
 * framework, so that it can be cross-compiled. Each returns false after printing the failed case.
 */
#ifndef CKPTD_TESTS_UNIT_COMMON_CODEC_KERNEL_CHECK_H
#define CKPTD_TESTS_UNIT_COMMON_CODEC_KERNEL_CHECK_H

#include "common/codec/hash.h"
#include "common/codec/simd/kernels.h"

bool kernel_check_hash(const kernels *set);
bool kernel_check_planes(const kernels *set);
bool kernel_check_copy(const kernels *set);
bool kernel_check_huffman(const kernels *set);
bool kernel_check_nan(const kernels *set);

#endif
