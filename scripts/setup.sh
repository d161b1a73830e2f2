# Part of ./run: installing what is missing, and building. All that it prints goes to standard
# error, which leaves standard output to the command's results.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/ckptd
venv=$cache/venv
oldest_venv=$cache/venv-oldest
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

have_admin() {
    PATH=$PATH:/usr/sbin:/sbin:/usr/lib/openssh have "$1"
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
    want_library libdeflate-dev libdeflate
    want_library libxxhash-dev libxxhash
    want_library libcjson-dev libcjson
    install_missing
}

need_test_tools() {
    want_library libcriterion-dev criterion
    want g++ have "${CXX:-c++}"
    want ccache have ccache
    want socat have socat
    want groff-base have groff
    want jq have jq
    want rsync have rsync
    want zip have zip
    want unzip have unzip
    want fuse3 have fusermount3
    want bindfs have bindfs
    want sshfs have sshfs
    want openssh-sftp-server have_admin sftp-server
    want exfat-fuse have_admin mount.exfat-fuse
    want exfatprogs have_admin mkfs.exfat
    want systemd have systemd-analyze
    if [[ $(uname -m) == x86_64 ]]; then
        want gcc-aarch64-linux-gnu have aarch64-linux-gnu-gcc
        want libc6-dev-arm64-cross test -e /usr/aarch64-linux-gnu/include/stdio.h
        want qemu-user have qemu-aarch64
    fi
    need_build_tools
}

# Where promtool is a package of its own, prometheus does not hold it.
download_promtool() {
    apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus
}

# Installing Debian's prometheus would start a server, so promtool is only taken out of it.
need_promtool() {
    PATH=$PATH:$cache/bin
    if have promtool || ! have apt-get; then
        return 0
    fi
    say "Unpacking promtool into $cache/bin"
    local folder
    folder=$(mktemp -d)
    (
        cd "$folder"
        download_promtool 2>/dev/null || { as_root apt-get update -qq && download_promtool; }
        dpkg-deb --fsys-tarfile prom*.deb | tar -x ./usr/bin/promtool
        install -D usr/bin/promtool "$cache/bin/promtool"
    ) >&2
    rm -rf "$folder"
}

# with_ccache TOP COMMAND...: for a build of sources that lie somewhere under TOP. Every build is in
# build/<name> of its sources, so that the compiler sees the same relative paths. All checkouts then
# share one compilation, as do the packages, the test environment and the install tests.
with_ccache() {
    CC=${CC:-cc} CCACHE_DIR=$cache/ccache CCACHE_MAXSIZE=2G CCACHE_BASEDIR=$(realpath "$1") \
        CCACHE_NOHASHDIR=1 CMAKE_C_COMPILER_LAUNCHER=ccache SKBUILD_BUILD_DIR=build/wheel "${@:2}"
}

# need_venv FOLDER: a Python environment in which the extension can be built.
need_venv() {
    local python=$1/bin/python
    if ! "$python" -c 'import pip' &>/dev/null; then
        python=python3
        want python3-venv python3 -c 'import ensurepip'
    fi
    want python3-dev "$python" -c \
        'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
    want ccache have ccache
    need_build_tools
    if [[ $python == python3 ]]; then
        say "Creating $1"
        python3 -m venv "$1"
    fi
}

# pip_install FOLDER REQUIREMENT...
pip_install() {
    "$1/bin/python" -m pip install --disable-pip-version-check "${@:2}" |
        sed -u '/^ *Requirement already satisfied/d' >&2
}

# Changes with the requirements, and with whatever else is installed in the environment.
environment_fingerprint() {
    {
        cat pyproject.toml scripts/oldest-requirements.txt
        find "$venv"/lib/python*/site-packages -maxdepth 1 -name '*.dist-info' \
            ! -name 'ckptd-*' -printf '%f %T@\n' | sort
    } | sha256sum
}

# Changes with the package's sources, and when someone else installs the package.
package_fingerprint() {
    {
        find CMakeLists.txt cmake include common proto daemon client \
            -name __pycache__ -prune -o -type f -print0 | sort -z | xargs -0 sha256sum
        find "$venv"/lib/python*/site-packages -maxdepth 1 -name 'ckptd-*' -printf '%f %T@\n'
    } | sha256sum
}

# is_current KIND: whether KIND_fingerprint gives what it gave after the last installation.
is_current() {
    [[ -e $venv/$1.fingerprint && $(<"$venv/$1.fingerprint") == "$("$1_fingerprint")" ]]
}

# need_environment FOLDER REQUIREMENT...: brings it up to those, and its ckptd up to this checkout.
need_environment() {
    local venv=$1
    need_venv "$venv"
    if ! is_current environment; then
        say "Installing ckptd and any missing Python tools into $venv; PyTorch takes a few GB"
        rm -rf build/wheel
        with_ccache . pip_install "$venv" "${@:2}" || die "pip could not install them"
        rm -rf build/wheel # it refers to the temporary environment in which pip built
        environment_fingerprint >"$venv/environment.fingerprint"
    elif ! is_current package; then
        say "Installing ckptd into $venv"
        with_ccache . pip_install "$venv" --quiet --no-deps --no-build-isolation . ||
            die "pip could not install it"
    fi
    package_fingerprint >"$venv/package.fingerprint"
}

need_python() {
    need_environment "$venv" '.[test]'
}

need_oldest_python() {
    need_environment "$oldest_venv" . --requirement scripts/oldest-requirements.txt
}

# build PRESET [TARGET...]
build() {
    local preset=$1 launcher=()
    shift
    if [[ $preset == release ]]; then
        need_build_tools
    else
        need_test_tools
        launcher=(with_ccache .)
    fi
    say "Building in build/$preset"
    "${launcher[@]}" cmake --preset "$preset" --log-level=WARNING >/dev/null
    "${launcher[@]}" cmake --build --preset "$preset" ${1:+--target} "$@" >&2
}
