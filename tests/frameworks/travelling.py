"""The ways in which users copy a folder, each with the real tool."""

import shutil
import subprocess

import pytest

# Each copies the folder $1 to the new folder $2.
WAYS = {
    "cp -r": 'cp -r "$1" "$2"',
    "tar": 'mkdir "$2" && tar -C "$(dirname "$1")" -c "${1##*/}" | tar -C "$2" -x --strip 1',
    "mv": 'mv "$1" "$2"',
    "rsync -r": 'rsync -r "$1/" "$2"',
    "rsync -rL": 'rsync -rL "$1/" "$2"',
    "zip": 'cd "$1" && zip -qr "$2.zip" . && unzip -q "$2.zip" -d "$2" && rm "$2.zip"',
    "cp without dot files": 'mkdir "$2" && cp -r "$1"/* "$2"',
}


def travel(way, source, target):
    """Returns `target`."""
    for tool in {"zip": ("zip", "unzip")}.get(way, way.split()[:1]):
        if shutil.which(tool) is None:
            pytest.skip(f"{tool} is not installed")
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["sh", "-c", WAYS[way], "sh", source, target], check=True, capture_output=True)
    return target


def names(run):
    """The children that are not hidden. A link has an arrow."""
    shown = (path for path in run.iterdir() if not path.name.startswith("."))
    return {path.name + " ->" * path.is_symlink() for path in shown}
