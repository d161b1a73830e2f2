#!/usr/bin/env bash
# Usage: scripts/demo.sh BIN_DIR
# Trains twice, once unbroken and once killed and resumed, and fails unless the weights are equal.
set -euo pipefail

bin=$(realpath "${1:?usage: scripts/demo.sh BIN_DIR}")
kill_step=30
work=$(mktemp -d -t ckptd-demo.XXXXXX)
export CKPTD_SOCKET=$work/ckptd.sock CKPTD_DAEMON=$bin/ckptd CKPTD_AUTOSTART=1

is_running() {
    grep -qs '^State:[[:space:]]*[^Z[:space:]]' "/proc/$1/status"
}

# The library started the daemon, so its pid has to be asked for.
clean_up() {
    local pid tries
    pid=$("$bin/ckptctl" status --json 2>/dev/null | grep -o '"pid":[0-9]*' | head -n 1) || true
    pid=${pid#*:}
    if [[ -n $pid ]] && kill "$pid"; then
        for ((tries = 0; tries < 100; tries++)); do
            is_running "$pid" || break
            sleep 0.1
        done
        ! is_running "$pid" || kill -KILL "$pid"
    fi
    rm -rf "$work"
}
trap clean_up EXIT

heading() {
    printf '\n%s\n\n' "$*"
}

fail() {
    printf '\nDEMO FAILED: %s\n' "$*" >&2
    exit 1
}

cd "$work"

heading "1. An unbroken run, for reference"
"$bin/train" unbroken unbroken.weights || fail "the unbroken run failed"

heading "2. The same run, killed with SIGKILL as soon as ckptd_save returns at step $kill_step"
status=0
# The shell's own report of the kill is silenced; the program's errors are not.
{ "$bin/train" killed resumed.weights "$kill_step" 2>&3; } 3>&2 2>/dev/null || status=$?
((status == 128 + 9)) || fail "the run ended with status $status, not by SIGKILL"
echo "killed"

heading "3. Started again: the daemon has finished that save on its own"
"$bin/train" killed resumed.weights | tee resumed.log || fail "the resumed run failed"
grep -qx "resumed from step $kill_step" resumed.log || fail "it did not resume from step $kill_step"

heading "4. ckptctl ls"
"$bin/ckptctl" ls killed || fail "ckptctl ls failed"

heading "5. The final weights"
sha256sum unbroken.weights resumed.weights
[[ -s unbroken.weights ]] || fail "no weights were written"
cmp unbroken.weights resumed.weights || fail "the resumed run's weights differ"
heading "The resumed run's weights are bit-identical to the unbroken run's."
