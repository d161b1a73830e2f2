# Part of ./run: the libFuzzer targets of tests/fuzz.

fuzz_targets=(socket table manifest index chunk safetensors lone_file)

has_fuzzer_runtime() {
    echo 'int LLVMFuzzerTestOneInput(void) { return 0; }' |
        clang -x c -fsanitize=fuzzer,address,undefined -o /dev/null -
}

need_fuzz_tools() {
    want clang have clang
    need_test_tools
    local release
    release=$(clang -dumpversion)
    # Older releases of Debian and Ubuntu have the runtime in a package that clang depends on.
    want "libclang-rt-${release%%.*}-dev" has_fuzzer_runtime
    install_missing
}

# fuzz_one TARGET FOLDER OPTION...: the corpus, the log and any failing input go into FOLDER.
fuzz_one() {
    local target=$1 out=$2/$1 launcher=() status=0 TIMEFORMAT='%0R %0U %0S' wall user system
    shift 2
    mkdir -p "$out/corpus"
    cat "tests/fuzz/$target.dict" >"$out/dict"
    [[ $target == table || $target == chunk ]] || cat tests/fuzz/json.dict >>"$out/dict"
    if can_fix_addresses; then
        launcher=(setarch -R)
    fi
    { time CKPTD_FUZZ_SEEDS=$out/corpus UBSAN_OPTIONS=print_stacktrace=1 "${launcher[@]}" \
        "build/fuzz/testbin/fuzz_$target" -dict="$out/dict" -artifact_prefix="$out/" \
        -max_len=8192 -timeout=60 -malloc_limit_mb=64 -close_fd_mask=2 -print_final_stats=1 \
        "$@" "$out/corpus" &>"$out/log"; } 2>"$out/time" || status=$?
    if ((status != 0)); then
        tail -n 80 "$out/log"
        echo "fuzz_$target FAILED; its log and input are in $out"
        return 1
    fi
    read -r wall user system <"$out/time"
    printf '%-11s %10d executions in %d s, with %d s of CPU\n' "$target" \
        "$(sed -n 's/^stat::number_of_executed_units: *//p' "$out/log")" "$wall" $((user + system))
}

# fuzz_all FOLDER OPTION...: all targets at once. A subshell, for the sake of its trap.
fuzz_all() (
    need_fuzz_tools
    build fuzz
    # A target that fails cannot remove its own files.
    CKPTD_FUZZ_SCRATCH=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
    export CKPTD_FUZZ_SCRATCH
    trap 'rm -rf "$CKPTD_FUZZ_SCRATCH"' EXIT
    pids=() status=0
    for target in "${fuzz_targets[@]}"; do
        fuzz_one "$target" "$@" &
        pids+=($!)
    done
    for pid in "${pids[@]}"; do
        wait "$pid" || status=1
    done
    exit "$status"
)

test_fuzz() {
    if [[ -n $filter ]]; then
        [[ " ${fuzz_targets[*]} " == *" $filter "* ]] ||
            die "no fuzzer is called '$filter'; there are: ${fuzz_targets[*]}"
        fuzz_targets=("$filter")
    fi
    rm -rf build/fuzz/short
    fuzz_all build/fuzz/short -seed=1 -runs=100000 -max_total_time=15
}

# The corpus is kept, so that the next run goes on from it.
run_fuzz() {
    [[ $1 =~ ^[1-9][0-9]*$ ]] || die "fuzz takes a number of seconds, not '$1'"
    fuzz_all build/fuzz/long -max_total_time="$1"
}
