"""What adapters ask about the folders in a run."""

import contextlib
import os

from ckptd import _native
from ckptd._api import history
from ckptd._api.history import Checkpoint
from ckptd.errors import Error, NotFoundError, warn

_MOST_SHOWN = 3


def is_checkpoint(path: str) -> bool:
    """Whether this is a checkpoint's folder, whole or not, or a link to one."""
    if os.path.isfile(os.path.join(path, "rank-00000.jsonl")):
        return True
    with contextlib.suppress(OSError), open(os.path.join(path, "manifest.json"), "rb") as manifest:
        return b'"ckptd"' in manifest.read(64)  # and not a file of the user's
    return False


def members(run: str) -> list[Checkpoint]:
    """The run's own checkpoints, in commit order."""
    return [each for each in history.checkpoints(run) if each.membership == "member"]


def resumable(run: str) -> list[Checkpoint]:
    """Those that "the latest" is chosen from: the members, or else the copies."""
    listed = history.checkpoints(run)
    own = [each for each in listed if each.membership == "member"]
    return own or [each for each in listed if each.membership != "renamed"]


def warn_of_renamed(run: str) -> None:
    """For a run in which nothing is resumable, whose job is about to start afresh."""
    if names := [os.path.basename(each.path) for each in history.checkpoints(run)]:
        shown = ", ".join(names[-_MOST_SHOWN:])
        warn(
            f"{run} holds only checkpoints that were renamed, such as {shown}; to resume from one, "
            "give its path"
        )


def describe(path: str) -> Checkpoint | None:
    """The checkpoint in that folder. None if it has gone, or its manifest cannot be read."""
    with contextlib.suppress(Error):
        return next(iter(history.folders(path)), None)
    return None


def is_unnamed(path: str) -> bool:
    """Whether that checkpoint was saved without a name, and still has its default one."""
    with contextlib.suppress(NotFoundError):
        for each in _native.list_run(os.fsencode(path)):
            default = f"{each['commit']:06}-step-{each['step']}"
            return each["name"] is None and os.path.basename(path) == default
    return False


def find_original(listed: list[Checkpoint], copy: Checkpoint) -> Checkpoint | None:
    """The one of `listed` that holds the same save. Commit numbers repeat from run to run."""
    save = (copy.time_ms, copy.step, copy.lineage)
    return next((each for each in listed if (each.time_ms, each.step, each.lineage) == save), None)
