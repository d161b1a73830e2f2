#!/bin/sh
# Cross-compiles the portable kernels for aarch64 and checks them under emulation.
# Usage: check_aarch64.sh PROJECT_ROOT XXHASH_HEADER
set -eu
root=$1

for tool in aarch64-linux-gnu-gcc qemu-aarch64; do
    if ! command -v "$tool" >/dev/null; then
        echo "skipped: $tool is not installed"
        exit 77
    fi
done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# Alone, because the folder that it comes from has the host's C library headers too.
cp "$2" "$work/xxhash.h"

compile() {
    aarch64-linux-gnu-gcc -std=gnu11 -Wall -Wextra -Wconversion -Werror \
        -I "$root" -I "$root/include" -isystem "$work" "$@"
}

# The kernels hash with NEON. The reference that they must match is xxHash's scalar code.
compile -O1 -DXXH_INLINE_ALL -DXXH_VECTOR=0 -c "$root/tests/unit/common/codec/kernel_check.c" -o "$work/check.o"
cd "$root/common/codec"
compile -O3 -static copy.c hash.c huffman/huffman.c simd/kernels.c simd/*_portable.c \
    "$root/tests/unit/common/codec/kernel_check_main.c" "$root/tests/unit/common/codec/nan_check.c" \
    "$root/tests/unit/common/codec/huffman_check.c" "$work/check.o" -o "$work/check"
qemu-aarch64 "$work/check"
