"""Which checkpoint `ckpt_path="last"` means."""

import math
import os
from typing import Any

from ckptd._api import history
from ckptd.adapters.lightning import _compat, paths, stock_files
from ckptd.errors import warn


def _saved_at(path: str) -> float:
    """A copy of a run has its own modification times. An unreadable folder may be the newest."""
    place = paths.canonical(path)
    if not os.path.isdir(place):
        return stock_files.saved_at(place)
    return max((found.time_ms / 1000 for found in history.checkpoints(place)), default=math.inf)


def _newest(candidates: list[str]) -> str:
    return candidates[0] if len(candidates) == 1 else max(candidates, key=_saved_at)


def _stand_in(saver: Any) -> str | None:
    """Where a ModelCheckpoint has no last checkpoint: the newest that was also saved as one.

    That is so after a roll-back by hand, and in a new folder that was given one checkpoint. Only
    a folder says which names its save had.
    """
    folder = paths.canonical_folder(saver.dirpath)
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


def find(trainer: Any, savers: list[Any]) -> tuple[Any, str | None]:
    """Its path or None, and the name that the job gives its last checkpoint, which may be empty."""
    if not all(paths.is_local(saver.dirpath) for saver in savers):
        return _compat.stock_last_path(trainer), None
    named = [path for saver in savers for path in _compat.last_checkpoints(saver, trainer)]
    others = [c.ckpt_path for c in trainer.callbacks if _compat.is_a(c, "OnExceptionCheckpoint")]
    named, others = (
        [path for path in found if os.path.exists(paths.canonical(path))]
        for found in (named, others)
    )
    if named or others:
        return _newest(named + others), os.path.basename(_newest(named)) if named else ""
    for saver in savers:
        if saver.save_last and (path := _stand_in(saver)):
            return path, ""
    return _compat.stock_last_path(trainer), None
