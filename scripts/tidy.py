"""Runs clang-tidy on what has changed: `python scripts/tidy.py TIDY BUILD CACHE FILE...`.

A file that passes leaves a stamp in CACHE, named after all that decides the result: clang-tidy's
version and settings, the compiler's options, and the file's text with its headers put in. A file
whose stamp exists is not checked again, so a later run checks only what an edit has reached.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def compiler_options(build: Path) -> dict[Path, list[str]]:
    """For each file, the compiler and its options, without the input and the output."""
    options: dict[Path, list[str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        options.setdefault(Path(entry["file"]).resolve(), words[: words.index("-o")])
    return options


def stamp_name(settings: bytes, file: Path, options: list[str]) -> str | None:
    """None if the file cannot be preprocessed, which clang-tidy will then explain."""
    done = subprocess.run([*options, "-E", "-C", "-dD", file], capture_output=True)
    if done.returncode != 0:
        return None
    text = shlex.join(options).encode() + done.stdout
    return hashlib.sha256(settings + text.replace(os.fsencode(ROOT), b"")).hexdigest()


def main() -> int:
    tidy, build, cache, *files = sys.argv[1:]
    settings = subprocess.check_output([tidy, "--version"]) + (ROOT / ".clang-tidy").read_bytes()
    options = compiler_options(Path(build))
    # A file that no target compiles, as one that a test builds by itself.
    usual_options = options[ROOT / "daemon/main.c"]
    Path(cache).mkdir(parents=True, exist_ok=True)

    def passes(name: str) -> bool:
        file = Path(name).resolve()
        stamp = stamp_name(settings, file, options.get(file, usual_options))
        if stamp is not None and Path(cache, stamp).exists():
            return True
        done = subprocess.run([tidy, "--quiet", "-p", build, file], capture_output=True, text=True)
        if done.returncode != 0:
            print(done.stdout + done.stderr, flush=True)
        elif stamp is not None:
            Path(cache, stamp).touch()
        return done.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, files))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
