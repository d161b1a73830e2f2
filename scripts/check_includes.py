"""Checks the structure of the C code: `python scripts/check_includes.py [ROOT]`.

A module is a .c file with the .h file of the same name. A folder may include only the folders
below it in USES, no modules include each other in a circle, and no folder, of C or of Python,
holds more than MAX_MODULES modules. import-linter checks the Python imports (see pyproject.toml).
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MAX_MODULES = 20
SOURCE_ROOTS = ("common", "proto", "daemon", "client")

# What each folder is built on. It may also use whatever those use. A folder that is not listed
# counts as part of the nearest one above it that is.
USES: dict[str, list[str]] = {
    "common/util": [],
    "common/fs": ["common/util"],
    "common/store": ["common/fs"],
    "common/codec": ["common/util"],
    "common/tensor": ["common/codec"],
    "common/format": ["common/store", "common/tensor"],
    "common/repo": ["common/format"],
    "common/interop": ["common/format"],
    "common/reader": ["common/interop", "common/repo"],
    "proto": ["common/format"],
    "daemon/os": ["common/fs"],
    "daemon/memory": ["daemon/os", "proto"],
    "daemon/pipeline": ["daemon/os", "proto", "common/reader"],
    "daemon/session": ["daemon/memory", "daemon/pipeline"],
    "daemon/monitor": ["daemon/session"],
    "daemon/ipc": ["daemon/monitor"],
    "daemon": ["daemon/ipc"],
    "client/lib/internal": ["proto"],  # what ckptctl needs beyond the public header
    "client/lib/base": ["client/lib/internal"],
    "client/lib/cuda": ["common/tensor"],
    "client/lib/slots": ["client/lib/base", "client/lib/cuda"],
    "client/lib/staging": ["client/lib/slots"],
    "client/lib/ledger": ["client/lib/base"],
    "client/lib/transport": ["client/lib/base"],
    "client/lib/session": [
        "client/lib/staging",
        "client/lib/ledger",
        "client/lib/transport",
        "common/interop",
        "common/repo",
    ],
    "client/lib/export": ["common/reader"],
    "client/lib/edit": ["common/reader"],
    "client/lib/api": ["client/lib/session", "client/lib/export", "client/lib/edit"],
    "client/cli/ui": ["common/util"],
    "client/cli/args": ["client/cli/ui"],
    "client/cli/node": ["client/cli/args", "proto"],
    "client/cli/checkpoint": ["client/cli/args", "common/interop", "common/repo"],
    "client/cli/commands": ["client/cli/node", "client/cli/checkpoint", "client/lib/internal"],
    "client/cli/top": ["client/cli/node"],
    "client/cli/doctor": [
        "client/cli/node",
        "client/lib/internal",
        "common/interop",
        "common/repo",
    ],
    "client/cli": ["client/cli/commands", "client/cli/doctor", "client/cli/top"],
    "client/python/native": ["common/util"],
    "client/examples": [],
}


def layer_of(module: PurePosixPath) -> str | None:
    return next((str(folder) for folder in module.parents if str(folder) in USES), None)


def layers_below(layer: str) -> set[str]:
    return {layer}.union(*map(layers_below, USES[layer]))


def read_includes(root: Path) -> dict[PurePosixPath, set[PurePosixPath]]:
    """The project's modules, each with the others that it includes."""
    includes: dict[PurePosixPath, set[PurePosixPath]] = defaultdict(set)
    for top in SOURCE_ROOTS:
        for file in sorted((root / top).rglob("*.[ch]")):
            module = PurePosixPath(file.relative_to(root).with_suffix(""))
            includes[module] |= set()
            for name in re.findall(r'^#\s*include\s*["<](.+?)[">]', file.read_text(), re.MULTILINE):
                for found in (file.parent / name, root / name):
                    if found.exists():
                        other = PurePosixPath(found.resolve().relative_to(root).with_suffix(""))
                        includes[module] |= {other} - {module}
    return includes


def wrong_directions(includes: dict[PurePosixPath, set[PurePosixPath]]) -> Iterator[str]:
    for module, others in includes.items():
        layer = layer_of(module)
        if layer is None:
            yield f"{module} is in a folder that {Path(__file__).name} does not list"
            continue
        allowed = layers_below(layer)
        for other in sorted(others):
            if layer_of(other) not in allowed:
                yield f"{module} includes {other}.h, but {layer} may not use {other.parent}"


def circles(includes: dict[PurePosixPath, set[PurePosixPath]]) -> Iterator[str]:
    try:
        graphlib.TopologicalSorter(includes).prepare()
    except graphlib.CycleError as error:
        yield "these include each other: " + " -> ".join(map(str, reversed(error.args[1])))


def crowded_folders(root: Path) -> Iterator[str]:
    modules: dict[Path, set[str]] = defaultdict(set)
    for top in (*SOURCE_ROOTS, "bench"):
        for file in (root / top).rglob("*"):
            if file.suffix in (".c", ".h", ".py") and file.stem != "__init__":
                modules[file.parent.relative_to(root)].add(file.stem)
    for folder, names in sorted(modules.items()):
        if len(names) > MAX_MODULES:
            yield f"{folder} has {len(names)} modules, and may have {MAX_MODULES}; split it"


def main() -> int:
    root = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[1]).resolve()
    includes = read_includes(root)
    faults = [*wrong_directions(includes), *circles(includes), *crowded_folders(root)]
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
