"""Lightning's checkpoint paths: the folder is a run, and the file name is a label in that run."""

import contextlib
import itertools
import json
import os
import re
from typing import Any

from ckptd.errors import (
    warn,
)

MARKER_FILE = "lightning.json"  # a side file of every checkpoint that the plug-in saves
_FOLDER_NAME = re.compile(r"\d+-step-\d+")


def canonical(path: Any) -> str:
    """One spelling of a path, which does not follow its label."""
    text = os.fsdecode(path).removeprefix("file://")
    if "://" in text:
        return text
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(text)))
    return os.path.join(os.path.realpath(folder), name)


def is_label(place: str) -> bool:
    try:
        return _FOLDER_NAME.fullmatch(os.readlink(place)) is not None
    except OSError:
        return False


def is_scratch(place: str) -> bool:
    """The Tuner and the spawn launcher pass state through hidden files, which they then remove."""
    return os.path.basename(place).startswith(".")


def read_marker(folder: str) -> dict[str, Any]:
    """What this plug-in noted in a checkpoint, even a damaged one. Empty for anyone else's."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        with open(os.path.join(folder, MARKER_FILE), "rb") as file:
            found = json.load(file)
        return found if isinstance(found, dict) else {}
    return {}


def replace_stock(place: str, label: str) -> None:
    """Give a durable checkpoint's label the name of a stock file, which stays under another."""
    names = (f"{place}.stock{number or ''}" for number in itertools.count())
    aside = next(name for name in names if not os.path.lexists(name))
    try:
        os.link(place, aside, follow_symlinks=False)  # so that the name is never absent
    except OSError:
        os.rename(place, aside)
    os.rename(label, place)
    warn(f"{place} is now a ckptd checkpoint; what had that name is kept as {aside}")
