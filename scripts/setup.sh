# Part of ./run: installing what is missing, and building. All that it prints goes to standard
# error, which leaves standard output to the command's results.

venv=${XDG_CACHE_HOME:-$HOME/.cache}/ckptd/venv
missing=()

say() {
    printf '==> %s\n' "$*" >&2
}

die() {
    printf 'run: %s\n' "$*" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

# want PACKAGE PROBE...: notes the Debian package as missing unless the probe succeeds.
want() {
    "${@:2}" &>/dev/null || missing+=("$1")
}

# Without pkg-config, a library counts as present if its package is.
want_library() {
    if have pkg-config; then
        want "$1" pkg-config --exists "$2"
    else
        want "$1" dpkg --status "$1"
    fi
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        sudo "$@"
    fi
}

install_missing() {
    ((${#missing[@]} > 0)) || return 0
    have apt-get || die "install your system's equivalents of these packages: ${missing[*]}"
    ((EUID == 0)) || have sudo || die "run this as root first: apt-get install ${missing[*]}"
    say "Installing with apt-get: ${missing[*]}"
    as_root apt-get update -qq >&2 || say "apt-get update failed; trying the lists at hand"
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "${missing[@]}" >&2
    missing=()
}

need_build_tools() {
    want gcc have "${CC:-cc}"
    want libc6-dev test -e /usr/include/stdio.h
    want cmake have cmake
    want ninja-build have ninja
    want pkg-config have pkg-config
    want_library libuv1-dev libuv
    want_library liblz4-dev liblz4
    want_library libzstd-dev libzstd
    want_library libxxhash-dev libxxhash
    want_library libcjson-dev libcjson
    install_missing
}

need_test_tools() {
    want_library libcriterion-dev criterion
    want g++ have "${CXX:-c++}"
    want socat have socat
    if [[ $(uname -m) == x86_64 ]]; then
        want gcc-aarch64-linux-gnu have aarch64-linux-gnu-gcc
        want libc6-dev-arm64-cross test -e /usr/aarch64-linux-gnu/include/stdio.h
        want qemu-user have qemu-aarch64
    fi
    need_build_tools
}

# Brings the environment up to pyproject.toml and reinstalls ckptd from this checkout, once a run.
need_python() {
    [[ -z ${python_ready:-} ]] || return 0
    local python=$venv/bin/python
    if ! "$python" -c 'import pip' &>/dev/null; then
        python=python3
        want python3-venv python3 -c 'import ensurepip'
    fi
    want python3-dev "$python" -c \
        'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
    need_build_tools
    if [[ $python == python3 ]]; then
        say "Creating $venv; PyTorch makes the first installation a few GB"
        python3 -m venv "$venv"
    fi
    say "Installing ckptd from this checkout, and any missing Python tools, into $venv"
    "$venv/bin/python" -m pip install --disable-pip-version-check '.[test]' |
        sed -u '/^ *Requirement already satisfied/d' >&2
    python_ready=1
}

# build PRESET [TARGET...]
build() {
    local preset=$1
    shift
    if [[ $preset == release ]]; then
        need_build_tools
    else
        need_test_tools
    fi
    say "Building in build/$preset"
    cmake --preset "$preset" --log-level=WARNING >/dev/null
    cmake --build --preset "$preset" ${1:+--target} "$@" >&2
}
