# Part of ./run: formats, lints, types and the direction of imports. clang-tidy and mypy, the slow
# ones, keep their results in the cache, and check only what has changed since.

# Releases of the clang tools disagree, so this one is used wherever it can be had.
clang_release=14

# sources EXTENSION...
sources() {
    local extension
    for extension; do
        find include common proto daemon client tests bench scripts -name "*.$extension" -type f
    done | sort
}

need_clang_tools() {
    local tool
    for tool in clang-format clang-tidy; do
        if have apt-cache && [[ -n $(apt-cache pkgnames "$tool-$clang_release") ]]; then
            want "$tool-$clang_release" have "$tool-$clang_release"
        else
            want "$tool" have "$tool"
        fi
    done
    need_test_tools
    clang_format=$(command -v "clang-format-$clang_release" || command -v clang-format)
    clang_tidy=$(command -v "clang-tidy-$clang_release" || command -v clang-tidy)
}

# The files that can be parsed here: without the CUDA Toolkit, not those that include its headers.
tidy_sources() {
    local file
    while read -r file; do
        if ! have nvcc && grep -q '^#include <cuda' "$file"; then
            skip "clang-tidy on $file: the CUDA Toolkit is not installed"
        else
            echo "$file"
        fi
    done < <(sources "$1")
}

lint_c() {
    say "clang-format"
    sources c h cc cpp cu cuh | xargs -d '\n' "$clang_format" --dry-run --Werror
    say "includes and folders"
    "$venv/bin/python" scripts/check_includes.py
    say "clang-tidy"
    cmake --preset default -B build/lint --log-level=WARNING -DCKPTD_PYTHON=ON \
        -DPython_EXECUTABLE="$venv/bin/python" >/dev/null
    tidy_sources c | xargs -d '\n' "$venv/bin/python" scripts/tidy.py "$clang_tidy" build/lint "$cache/tidy"
    local toolkit
    toolkit=$(sed -n 's/^CUDAToolkit_BIN_DIR:PATH=//p' build/lint/CMakeCache.txt)/..
    tidy_sources cu | xargs -r -d '\n' -I '{}' "$clang_tidy" --quiet '{}' -- \
        -x cuda --cuda-host-only -nocudainc -nocudalib -I. -Iinclude \
        -isystem "$toolkit/include" -include scripts/tidy_cuda.cuh
}

lint_python() {
    say "ruff"
    "$venv/bin/ruff" check .
    "$venv/bin/ruff" format --check .
    if "$venv/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        say "import-linter"
        PYTHONPATH=client/python "$venv/bin/lint-imports" --no-cache --no-logo
    else
        skip "import-linter: it needs Python 3.11"
    fi
    say "mypy"
    sources py pyi | grep -E '^(client|bench|scripts)/' | grep -v '/test_[^/]*$' |
        xargs -d '\n' "$venv/bin/mypy" --strict --cache-dir "$cache/mypy"
}

run_format() {
    need_clang_tools
    [[ -x $venv/bin/ruff ]] || need_python
    sources c h cc cpp cu cuh | xargs -d '\n' "$clang_format" -i
    "$venv/bin/ruff" check --quiet --select I --fix .
    "$venv/bin/ruff" format .
}
