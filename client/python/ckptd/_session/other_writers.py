"""Lone files that a daemon is writing for another process, such as one that was killed."""

import contextlib
import fcntl
import os
import time

from ckptd._session import pending_paths
from ckptd.errors import WaitTimeoutError

# The folder in which a daemon writes a lone file, and the lock that it holds there meanwhile.
_WORK_PREFIX, _WORK_LOCK = ".ckptd-work-", ".live"
_MOST_FILES_AWAITED = 3  # a job that died had two slots, and a live one may never pause
_POLL_S = 0.05


def _drafts(folder: str) -> dict[str, list[int]]:
    """The files that a daemon is writing there, each with numbers that change as it goes on."""
    found = {}
    with contextlib.suppress(OSError), pending_paths.unguarded():
        for name in [each for each in os.listdir(folder) if each.startswith(_WORK_PREFIX)]:
            work = os.path.join(folder, name)
            with contextlib.suppress(OSError), open(os.path.join(work, _WORK_LOCK), "rb") as lock:
                if not lock.read(1):
                    continue  # it is signed once it is locked, and a look before that could fail it
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    found[name] = [each.stat().st_mtime_ns for each in list(os.scandir(work))]
    return found


def await_other_writers(folder: str, timeout_s: float) -> None:
    """Let the files that are being written in `folder` appear, such as those of a killed job."""
    for _ in range(_MOST_FILES_AWAITED):
        awaited, deadline = _drafts(folder), time.monotonic() + timeout_s
        if not awaited:
            return
        while awaited:
            time.sleep(_POLL_S)
            left = {name: marks for name, marks in _drafts(folder).items() if name in awaited}
            if left != awaited:
                awaited, deadline = left, time.monotonic() + timeout_s
            elif time.monotonic() > deadline:
                raise WaitTimeoutError(
                    f"waited {timeout_s:g} s without progress for a daemon to finish the file in "
                    f"{os.path.join(folder, min(awaited))}; see `ckptctl status` on its node"
                )
