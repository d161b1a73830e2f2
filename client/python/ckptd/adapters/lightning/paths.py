"""Lightning's checkpoint paths. In ckptd's format, the folder of such a path is a run."""

import contextlib
import json
import os
import re
from typing import Any, NamedTuple

from ckptd._api import history
from ckptd._api.history import Checkpoint
from ckptd._session import pending_paths

MARKER_FILE = "lightning.json"  # in every folder that the plug-in saves
SHARDS, CAPTURED = "shards", "captured"  # its "layout". It has none if rank 0 saved the whole state
_DEFAULT_NAME = re.compile(r"\d+-step-\d+")
_SIGNS_OF_A_CHECKPOINT = (MARKER_FILE, "manifest.json", "rank-00000.jsonl")


class SecondName(NamedTuple):
    """A further path for a save."""

    place: str
    is_link: bool


def is_local(path: Any) -> bool:
    """False for a URL, and for an open file."""
    is_path = isinstance(path, str | os.PathLike)
    return is_path and "://" not in os.fsdecode(path).removeprefix("file://")


def canonical(path: Any) -> str:
    """One spelling of a path, which does not follow a link at its end."""
    text = os.fsdecode(path).removeprefix("file://")
    if "://" in text:
        return text
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(text)))
    return os.path.join(os.path.realpath(folder), name)


def canonical_folder(path: Any) -> str:
    """As `canonical` spells the folder of a path in it."""
    return os.path.dirname(canonical(os.path.join(path, "name")))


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


def holds_whole_state(place: str) -> bool:
    """Whether it is a checkpoint of ckptd's format that rank 0 saved alone."""
    marker = read_marker(place)
    return bool(marker) and "layout" not in marker


def holds_our_format(folder: str) -> bool:
    with contextlib.suppress(OSError), pending_paths.unguarded():
        for child in [entry.path for entry in list(os.scandir(folder)) if entry.is_dir()]:
            with contextlib.suppress(OSError):  # it may be somebody else's
                if holds_whole_state(child):
                    return True
    return False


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
