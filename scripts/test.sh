# Part of ./run: `./run test` and `./run check`. Each of their parts is a function test_<part>.

test_parts=(lint c asan tsan fuzz demo python oldest install)
parts_on_request=(nfs)
filter= # if set, the one part that runs takes only the tests with this in their names

# Notes something that was not checked, for the summary.
skip() {
    echo "$*" >>"$scratch/skips"
}

# criterion_programs_with PRESET TEXT: those that hold a suite or test with TEXT in its name.
criterion_programs_with() {
    local name
    ctest --preset "$1" --show-only --label-regex criterion | sed -n 's/^ *Test *#[0-9]*: //p' |
        while read -r name; do
            if [[ $("build/$1/testbin/$name" --list) == *"$2"* ]]; then
                echo "$name"
            fi
        done
}

# run_ctest PRESET OPTION...: a filter picks ctest's tests, or else the Criterion tests inside them.
# Many tests wait for a daemon or a timer, so one more runs than there are CPUs. ctest shows nothing
# of a program that passes, so the skips are taken from its log.
run_ctest() {
    local preset=$1 status=0 line launcher=() programs
    shift
    if [[ $preset != default ]] && can_fix_addresses; then
        launcher=(setarch -R)
    fi
    if [[ -n $filter && $(ctest --preset "$preset" --show-only -R "$filter") == *"Test"*"#"* ]]; then
        set -- "$@" -R "$filter"
    elif [[ -n $filter ]]; then
        programs=$(criterion_programs_with "$preset" "$filter" | paste -sd '|')
        [[ -n $programs ]] || die "no test of the $preset build has '$filter' in its name"
        set -- "$@" -R "^($programs)\$"
        launcher+=(env "CRITERION_TEST_PATTERN=*$filter*")
    fi
    "${launcher[@]}" ctest --preset "$preset" --parallel $(($(nproc) + 1)) "$@" || status=$?
    while read -r line; do
        [[ -n $filter && $line == *disabled* ]] || skip "$preset: ${line#*] }"
    done < <(grep -aF '[SKIP]' "build/$preset/Testing/Temporary/LastTest.log")
    return "$status"
}

# Older sanitizer runtimes crash on kernels that randomise 32 bits of each address.
can_fix_addresses() {
    setarch -R true 2>/dev/null
}

# Reports go to files, so that one from a daemon counts even if no test notices its end.
run_sanitized() {
    local preset=$1 status=0 report
    local options="log_path='$scratch/$preset-report'"
    build "$preset"
    ASAN_OPTIONS=$options UBSAN_OPTIONS=$options TSAN_OPTIONS=$options \
        run_ctest "$preset" || status=$?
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

# run_pytest PART ENVIRONMENT FOLDER...: a filter is a path, or an expression for pytest's -k.
run_pytest() {
    local part=$1 pytest=$2/bin/pytest status=0
    shift 2
    if [[ -e ${filter%%::*} ]]; then
        set -- "$filter"
    elif [[ -n $filter ]]; then
        set -- "$@" -k "$filter"
    fi
    # Many tests start a Python, which would otherwise compile their modules again each time.
    env -u PYTHONDONTWRITEBYTECODE \
        "$pytest" -ra -n 3 --dist loadgroup --basetemp "$scratch/$part" "$@" |
        tee "$scratch/pytest" || status=$?
    sed -n "s/^SKIPPED /$part: /p" "$scratch/pytest" >>"$scratch/skips"
    return "$status"
}

# test_python [ARGUMENT...]. The programs themselves come first on PATH, before the Python commands
# that lead to them.
test_python() {
    local programs=("$venv"/lib/python*/site-packages/ckptd/bin)
    PATH=${programs[0]}:$venv/bin:$PATH run_pytest python "$venv" "$@"
}

# Only the files that have such a test are collected, since the others import what is not there.
test_oldest() {
    local programs=("$oldest_venv"/lib/python*/site-packages/ckptd/bin) files
    mapfile -t files < <(grep -rl --include='test_*.py' 'pytest\.mark\.oldest' tests | sort)
    PYTEST_ADDOPTS="-m oldest" PATH=${programs[0]}:$oldest_venv/bin:$PATH \
        run_pytest oldest "$oldest_venv" "${files[@]}"
}

test_install() {
    local out=$scratch/dist
    package_wheel "$out"
    if have dpkg-deb; then
        package_deb "$out"
    else
        build_for_deb
    fi
    CKPTD_DIST=$out with_ccache "$scratch" run_pytest install "$package_venv" tests/system/install
}

# The parts of `./run check` leave out the crash sweeps, the frameworks and the other CPU.
test_quick_c() {
    build default
    run_ctest default --label-exclude 'faults|slow'
}

test_quick_python() {
    test_python -m "not slow" tests/unit/python tests/integration/{python,cli} tests/golden
}

# Installs for all the parts first, so that any question from sudo comes at the start.
prepare_tests() {
    need_test_tools
    if [[ " $* " == *" lint "* ]]; then
        need_clang_tools
    fi
    if [[ " $* " == *" fuzz "* ]]; then
        need_fuzz_tools
    fi
    if [[ " $* " == *" lint "* || " $* " == *"python "* || " $* " == *" nfs "* ]]; then
        need_python
    fi
    if [[ " $* " == *" oldest "* ]]; then
        need_oldest_python
    fi
    if [[ " $* " == *" nfs "* ]]; then
        need_nfs_machine
    fi
    if [[ " $* " == *"python "* ]]; then
        need_promtool
    fi
    if [[ " $* " == *" install "* ]]; then
        need_install_test_tools
    fi
}

# A part stops at its first failure, and the later parts still run.
run_parts() {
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
        summary+=("$(printf '%-12s %s in %d s' "$part" "$result" $((SECONDS - started)))")
    done
    echo
    sed 's/^/SKIPPED  /' "$scratch/skips"
    printf '%s\n' "${summary[@]}"
    return "$failed"
}

is_test_part() {
    [[ " ${test_parts[*]} ${parts_on_request[*]} " == *" $1 "* ]]
}

# run_tests [PART...], or run_tests PART FILTER
run_tests() {
    local part
    if (($# == 2)) && ! is_test_part "$2" && [[ $1 != lint && $1 != demo ]]; then
        filter=$2
        set -- "$1"
    fi
    (($# > 0)) || set -- "${test_parts[@]}"
    for part; do
        if ! is_test_part "$part"; then
            echo "run: no test part is called '$part'; there are:" \
                "${test_parts[*]} ${parts_on_request[*]}" >&2
            exit 2
        fi
    done
    run_parts "$@"
}
