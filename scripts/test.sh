# Part of ./run: the parts of `./run test`, each a function test_<part>.

test_parts=(lint c asan tsan fuzz demo python install)

# Notes something that was not checked, for the summary.
skip() {
    echo "$*" >>"$scratch/skips"
}

# run_ctest PRESET [LAUNCHER...]. ctest shows nothing of a program that passes, so the skips are
# taken from its log.
run_ctest() {
    local preset=$1 status=0 line
    shift
    "$@" ctest --preset "$preset" --parallel "$(nproc)" || status=$?
    while read -r line; do
        skip "$preset: ${line#*] }"
    done < <(grep -aF '[SKIP]' "build/$preset/Testing/Temporary/LastTest.log")
    return "$status"
}

# Older sanitizer runtimes crash on kernels that randomise 32 bits of each address.
can_fix_addresses() {
    setarch -R true 2>/dev/null
}

# Reports go to files, so that one from a daemon counts even if no test notices its end.
run_sanitized() {
    local preset=$1 status=0 launcher=() report
    local options="log_path='$scratch/$preset-report'"
    build "$preset"
    if can_fix_addresses; then
        launcher=(setarch -R)
    fi
    ASAN_OPTIONS=$options UBSAN_OPTIONS=$options TSAN_OPTIONS=$options \
        run_ctest "$preset" "${launcher[@]}" || status=$?
    for report in "$scratch/$preset-report".*; do
        if [[ -e $report ]] && grep -qE 'SUMMARY: |runtime error: ' "$report"; then
            cat "$report"
            status=1
        fi
    done
    return "$status"
}

test_lint() {
    lint_c
    lint_python
}

test_c() {
    build default
    run_ctest default
}

test_asan() {
    run_sanitized asan
}

test_tsan() {
    if [[ $(uname -m) == x86_64 ]]; then
        run_sanitized tsan
    else
        skip "tsan: Criterion starts under ThreadSanitizer only on x86-64"
    fi
}

test_demo() {
    run_demo
}

# run_pytest PART ENVIRONMENT ARGUMENT...
run_pytest() {
    local status=0
    "$2/bin/pytest" -ra "${@:3}" | tee "$scratch/pytest" || status=$?
    sed -n "s/^SKIPPED /$1: /p" "$scratch/pytest" >>"$scratch/skips"
    return "$status"
}

# The programs themselves come first on PATH, before the Python commands that lead to them.
test_python() {
    local programs=("$venv"/lib/python*/site-packages/ckptd/bin)
    PATH=${programs[0]}:$venv/bin:$PATH run_pytest python "$venv" -n 2 --dist loadgroup \
        tests/python tests/integration/cli tests/bench
}

test_install() {
    local out=$scratch/dist
    package_wheel "$out"
    if have dpkg-deb; then
        package_deb "$out"
    else
        build_for_deb
    fi
    CKPTD_DIST=$out with_ccache "$scratch" run_pytest install "$package_venv" \
        -n 2 --dist loadgroup --basetemp "$scratch/install" tests/install
}

# Installs for all the parts first, so that any question from sudo comes at the start.
prepare_tests() {
    local part
    for part; do
        if [[ " ${test_parts[*]} " != *" $part "* ]]; then
            echo "run: no test part is called '$part'; there are: ${test_parts[*]}" >&2
            exit 2
        fi
    done
    need_test_tools
    if [[ " $* " == *" lint "* ]]; then
        need_clang_tools
    fi
    if [[ " $* " == *" fuzz "* ]]; then
        need_fuzz_tools
    fi
    if [[ " $* " == *" lint "* || " $* " == *" python "* ]]; then
        need_python
    fi
    if [[ " $* " == *" python "* ]]; then
        need_promtool
    fi
    if [[ " $* " == *" install "* ]]; then
        need_install_test_tools
    fi
}

# A part stops at its first failure, and the later parts still run.
run_tests() {
    (($# > 0)) || set -- "${test_parts[@]}"
    prepare_tests "$@"
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    touch "$scratch/skips"
    export CKPTD_SOCKET=$scratch/ckptd.sock
    local part started result failed=0 summary=()
    for part; do
        say "Testing: $part"
        started=$SECONDS
        # Under `if` or `||`, bash would ignore errexit inside the part.
        set +e
        (
            set -e
            "test_$part"
        )
        (($? == 0)) && result=passed || result=FAILED failed=1
        set -e
        summary+=("$(printf '%-8s %s in %d s' "$part" "$result" $((SECONDS - started)))")
    done
    echo
    sed 's/^/SKIPPED  /' "$scratch/skips"
    printf '%s\n' "${summary[@]}"
    return "$failed"
}
