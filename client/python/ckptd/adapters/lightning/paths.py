"""Lightning's checkpoint paths: the folder is a run, and the file name is a checkpoint's in it."""

import contextlib
import json
import os
import re
from typing import Any

from ckptd._api import history
from ckptd._api.history import Checkpoint

MARKER_FILE = "lightning.json"  # a side file of every checkpoint that the plug-in saves
_DEFAULT_NAME = re.compile(r"\d+-step-\d+")
_SIGNS_OF_A_CHECKPOINT = (MARKER_FILE, "manifest.json", "rank-00000.jsonl")


def canonical(path: Any) -> str:
    """One spelling of a path, which does not follow a link at its end."""
    text = os.fsdecode(path).removeprefix("file://")
    if "://" in text:
        return text
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(text)))
    return os.path.join(os.path.realpath(folder), name)


def is_scratch(place: str) -> bool:
    """The Tuner and the spawn launcher pass state through hidden files, which they then remove."""
    return os.path.basename(place).startswith(".")


def is_in_run(place: str) -> bool:
    return os.path.isdir(os.path.join(os.path.dirname(place), ".pending"))


def is_other_directory(place: str) -> bool:
    """A directory with contents that are no checkpoint's, not even a damaged one's."""
    try:
        names = [] if os.path.islink(place) else os.listdir(place)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return bool(names) and set(names).isdisjoint(_SIGNS_OF_A_CHECKPOINT)


def is_stock(place: str) -> bool:
    """Of a path that exists: whether it is not ckptd's to remove."""
    return not os.path.isdir(place) or is_other_directory(place)


def read_marker(folder: str) -> dict[str, Any]:
    """What this plug-in noted in a checkpoint, even a damaged one. Empty for anyone else's."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        with open(os.path.join(folder, MARKER_FILE), "rb") as file:
            found = json.load(file)
        return found if isinstance(found, dict) else {}
    return {}


def _saved_links(checkpoint: Checkpoint) -> list[str]:
    """A marker that lists none is from format 1, in which every name was a link.

    One that was to replace a stock file was made as NAME.new, and then renamed.
    """
    marker = read_marker(checkpoint.path)
    if not marker or "links" in marker:
        return list(marker.get("links", ()))
    return [name.removesuffix(".new") for name in checkpoint.saved_names]


def lost_links(folder: str) -> dict[str, str]:
    """In a run that was copied without its links, the path of each and of its checkpoint."""
    found = [each for each in history.folders(folder) if each.membership != "renamed"]
    targets: dict[str, str | None] = {}
    for checkpoint in found:
        links = _saved_links(checkpoint)
        if set(links) & set(checkpoint.labels):
            return {}
        for name in (*checkpoint.saved_names, *links):
            targets.pop(name, None)  # so that each checkpoint's come in the order of its save
            targets[name] = checkpoint.path if name in links else None
    places = {os.path.join(folder, name): target for name, target in targets.items()}
    return {place: to for place, to in places.items() if to and not os.path.lexists(place)}


def mend_links(folder: str) -> None:
    """Lightning finds checkpoints by name, and one that has neither name nor link is pruned."""
    for place, target in lost_links(folder).items():
        try:
            os.symlink(os.path.basename(target), place)
        except OSError:  # the filesystem has no links, so the folder takes its first name
            if _DEFAULT_NAME.fullmatch(os.path.basename(target)) and os.path.isdir(target):
                os.rename(target, place)


def locate(place: str) -> str | None:
    """What ckptd reads for that path. None for a stock file, and where nothing is or will be."""
    if os.path.isdir(place):
        return place
    folder = os.path.dirname(place)
    if os.path.isfile(place) or not os.path.isdir(folder):
        return None
    # A name is absent for a moment as it changes hands, which ckptd's reader knows.
    return lost_links(folder).get(place, place if is_in_run(place) else None)
