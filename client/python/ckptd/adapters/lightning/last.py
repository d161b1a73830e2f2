"""Which checkpoint `ckpt_path="last"` means."""

import math
import os
from typing import Any

from ckptd._api import history
from ckptd.adapters.lightning import paths
from ckptd.errors import warn


def _saved_at(path: str) -> float:
    """A copy of a run has its own modification times. An unreadable folder may be the newest."""
    place = paths.canonical(path)
    if not os.path.isdir(place):
        return os.path.getmtime(place)
    return max((found.time_ms / 1000 for found in history.checkpoints(place)), default=math.inf)


def newest(candidates: list[str]) -> str:
    return candidates[0] if len(candidates) == 1 else max(candidates, key=_saved_at)


def stand_in(saver: Any) -> str | None:
    """Where a ModelCheckpoint has no last checkpoint: the newest that was also saved as one.

    That is so after a roll-back by hand, and in a new folder that was given one checkpoint.
    """
    folder = os.path.realpath(paths.canonical(saver.dirpath))
    lost = paths.lost_links(folder)
    for found in reversed(history.folders(folder)):
        if not any(name.startswith(saver.CHECKPOINT_NAME_LAST) for name in found.saved_names):
            continue
        named = (os.path.join(folder, name) for name in found.saved_names)
        for place in named:
            if found.path in (os.path.realpath(place), lost.get(place)):
                warn(f"{folder} has no last checkpoint, so {place} is loaded, the newest there")
                return place
    return None
