"""Checking a checkpoint that is one torch.save file, and finding one to take its place."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from ckptd._api import history, load
from ckptd._api.history import Checkpoint
from ckptd._session import pending_paths
from ckptd.adapters.lightning import paths
from ckptd.errors import DamagedError, Error

_STARTS = (b"PK", b"\x80")  # of a zip, and of the pickle that torch wrote before
_MARK_OFFSET, _MARK = 30, b"archive/data.pklck"  # see "Stock files" in docs/internals/format.md


def _describe(place: str) -> Checkpoint | None:
    """None for a file that ckptd did not write, and for one whose index is damaged."""
    with contextlib.suppress(Error):
        return next(iter(history.folders(place)), None)
    return None


def has_nan(place: str) -> bool:
    found = _describe(place)
    return found is not None and not found.healthy


def saved_at(place: str) -> float:
    """A copy has a modification time of its own."""
    found = _describe(place)
    return os.path.getmtime(place) if found is None else found.time_ms / 1000


def check(path: Any, must_look_whole: bool = False) -> None:
    """Raises DamagedError for a damaged file that ckptd wrote. Any other is left to its reader.

    One that has lost its start does not show who wrote it. With `must_look_whole` it is damaged.
    """
    if not paths.is_local(path):
        return
    place = paths.canonical(path)
    pending_paths.await_path(place)
    if not os.path.isfile(place):
        return
    with open(place, "rb") as file:
        start = file.read(_MARK_OFFSET + len(_MARK))
    if start[_MARK_OFFSET:] == _MARK:
        load.verify(place)
    elif must_look_whole and not start.startswith(_STARTS):
        raise DamagedError(f"{place} is damaged: it does not start like a torch.save file")


def _continues_as(place: str, last_name: str, allow_pickle: bool) -> bool:
    """Whether it has optimizer state, and its job's last checkpoint has that name."""
    try:
        check(place)
        checkpoint = torch.load(place, "cpu", weights_only=not allow_pickle, mmap=True)
        states = [each for each in checkpoint["callbacks"].values() if isinstance(each, dict)]
        names = [os.path.basename(s["last_model_path"]) for s in states if "last_model_path" in s]
        return "optimizer_states" in checkpoint and last_name in names
    except Exception:  # it may be anything, and a broken pickle raises nearly anything
        return False


def fallbacks(damaged: str, last_name: str, allow_pickle: bool) -> Iterator[str]:
    """The other checkpoints of the same job in and below its folder, newest first."""
    found = [
        os.path.join(folder, name)
        for folder, _, names in os.walk(os.path.dirname(damaged))
        for name in names
        if os.path.splitext(name)[1] == os.path.splitext(damaged)[1]
    ]
    others = [p for p in found if not os.path.islink(p) and p != os.path.realpath(damaged)]
    for place in sorted(others, key=saved_at, reverse=True):
        if _continues_as(place, last_name, allow_pickle):
            yield place
