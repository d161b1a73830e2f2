# Part of ./run: the sdist, the wheel and the .deb.

package_venv=$cache/packaging
package_tools=(auditwheel build patchelf 'pip>=24' pytest pytest-timeout pytest-xdist
    'scikit-build-core>=0.11')

need_wheel_tools() {
    need_venv "$package_venv"
    local stamp=$package_venv/tools
    [[ ! -e $stamp || $(<"$stamp") != "${package_tools[*]}" ]] || return 0
    say "Installing the packaging tools into $package_venv"
    pip_install "$package_venv" --quiet "${package_tools[@]}"
    echo "${package_tools[*]}" >"$stamp"
}

need_deb_tools() {
    have dpkg-deb || die "a .deb needs Debian or Ubuntu; try ./run package wheel"
    want dpkg-dev have dpkg-shlibdeps
    want ccache have ccache
    need_build_tools
}

need_install_test_tools() {
    want git have git
    need_wheel_tools
    if have dpkg-deb; then
        need_deb_tools
    fi
}

# quietly COMMAND...: shows its output only if it fails.
quietly() {
    local said
    said=$("$@" 2>&1) || {
        echo "$said" >&2
        return 1
    }
}

# package_wheel OUT. The wheel is built from the sdist, which shows that the sdist is complete.
package_wheel() (
    need_wheel_tools
    say "Building the sdist and the wheel"
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    export PATH=$package_venv/bin:$PATH TMPDIR=$work
    packaging/notices "$work/notices" libuv liblz4 libzstd libdeflate libxxhash libcjson
    with_ccache "$work" quietly pyproject-build --no-isolation --outdir "$work/plain" \
        -Ccmake.define.CKPTD_NOTICES="$work/notices"
    quietly auditwheel repair --only-plat --wheel-dir "$work/repaired" "$work"/plain/*.whl
    mkdir -p "$1"
    rm -f "$1"/ckptd-*.{whl,tar.gz}
    mv "$work"/plain/*.tar.gz "$work"/repaired/*.whl "$1"
)

# The install tests use this build on systems without dpkg too.
build_for_deb() {
    say "Building in build/deb"
    with_ccache . cmake --preset deb --log-level=WARNING >/dev/null
    with_ccache . quietly cmake --build --preset deb
}

# package_deb OUT
package_deb() {
    need_deb_tools
    build_for_deb
    mkdir -p "$1"
    rm -f "$1"/ckptd_*.deb
    packaging/deb/assemble build/deb "$1"
}

run_package() {
    case ${1:-both} in
    deb) package_deb dist ;;
    wheel) package_wheel dist ;;
    both)
        package_wheel dist
        package_deb dist
        ;;
    *) die "there is no kind of package called '$1'; there are: deb wheel" ;;
    esac
    ls -1 dist/*
}
