"""The link of `save_last="link"`, which may move only once its target is durable.

The daemon finishes a killed job's file, and that job can no longer move the link. So a hidden link
beside it, the intent, is made in the save call, and the next job finishes what it finds.
"""

import contextlib
import os
import re
import shutil

from ckptd._api import disk
from ckptd.adapters.lightning import stock_files

_INTENT = re.compile(r"\.next-[0-9a-f]{16}-(.+)\.link", re.DOTALL)


def move(target: str, place: str) -> None:
    """In one step, and durably, since the old target may be removed next."""
    folder = os.path.dirname(place)
    draft = os.path.join(folder, f".link-{os.urandom(8).hex()}")
    try:
        try:
            os.symlink(os.path.relpath(target, folder), draft)
        except OSError:  # as Lightning does on a filesystem without links
            shutil.copy(target, draft)
            disk.sync(draft)
        if os.path.isdir(place) and not os.path.islink(place):
            shutil.rmtree(place)
        os.replace(draft, place)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
    disk.sync(folder)


def intend(target: str, place: str) -> str:
    """Returns the intent's path. A filesystem without links gets none."""
    folder, name = os.path.split(place)
    intent = os.path.join(folder, f".next-{os.urandom(8).hex()}-{name}.link")
    with contextlib.suppress(OSError):
        os.symlink(os.path.relpath(target, folder), intent)
    return intent


def drop(intent: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(intent)


def finish_intended(folder: str) -> None:
    """Call it once no daemon is writing there. A link never moves to an older checkpoint."""
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        if match := _INTENT.fullmatch(name):
            intent, place = os.path.join(folder, name), os.path.join(folder, match[1])
            target = os.path.realpath(intent)
            if os.path.isfile(target) and (
                not os.path.exists(place)
                or stock_files.saved_at(place) < stock_files.saved_at(target)
            ):
                move(target, place)
            drop(intent)
