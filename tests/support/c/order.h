/* Tensors whose axes lie in another order. Places are worked out one by one, as the reference for
 * the product's copies. */
#ifndef CKPTD_TESTS_SUPPORT_C_ORDER_H
#define CKPTD_TESTS_SUPPORT_C_ORDER_H

#include "ckptd.h"

#define SHAPE(...) ((const uint64_t[]){__VA_ARGS__})
#define ORDER(...) ((const uint32_t[]){__VA_ARGS__})

/* Lays `rows`, the tensor's elements in row-major order, out in `data` as its axis_order says. */
void order_lay_out(const ckptd_tensor *tensor, const void *rows, void *data);

#endif
