"""Runs clang-tidy on what has changed: `python scripts/tidy.py TIDY BUILD CACHE FILE...`.

A file that passes leaves a stamp in CACHE, named after what decides the result: clang-tidy's
version and settings, the compiler's options, and the text of the file and its headers. A file
whose stamp exists is not checked again, so a later run checks only what an edit has reached. The
system's headers do not count, so remove CACHE after upgrading a library.
"""

import functools
import hashlib
import json
import os
import re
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


@functools.cache
def included_by(file: Path) -> list[Path]:
    """The project's own headers that it names, also under an #if that is false."""
    names = re.findall(r'^#\s*include\s*["<](.+?)[">]', file.read_text(), re.MULTILINE)
    folders = (file.parent, ROOT, ROOT / "include")
    places = (folder / name for name in names for folder in folders)
    return [place.resolve() for place in places if place.is_file()]


def stamp_name(settings: bytes, file: Path, options: list[str]) -> str:
    files = [file]
    for each in files:
        files += [header for header in included_by(each) if header not in files]
    names = shlex.join([*options, *map(str, files)]).replace(str(ROOT), "")
    digest = hashlib.sha256(settings + names.encode())
    for each in files:
        digest.update(each.read_bytes())
    return digest.hexdigest()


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
        if Path(cache, stamp).exists():
            return True
        done = subprocess.run([tidy, "--quiet", "-p", build, file], capture_output=True, text=True)
        if done.returncode != 0:
            print(done.stdout + done.stderr, flush=True)
        else:
            Path(cache, stamp).touch()
        return done.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, files))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
