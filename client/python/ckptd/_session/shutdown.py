"""Closes the runs that their user did not: when collected, when opened again, and at exit.

No caller is there to raise a failure to, so it is printed, and the process does not exit with 0.
"""

import atexit
import contextlib
import os
import sys
import weakref

from ckptd._session import exit_status
from ckptd._session.session import Run, is_crash
from ckptd.errors import ReentryError

# Each run of this process, with its directory's device and inode.
_runs: dict[Run, tuple[int, int] | None] = {}
_hooked_pid = 0


def register(owner: object, run: Run) -> None:
    """Close `run` when `owner` is collected or the process ends, and close any that it replaces."""
    identity = None
    with contextlib.suppress(OSError):
        status = os.stat(run.directory)
        identity = (status.st_dev, status.st_ino)
    others = _runs.copy()
    _runs[run] = identity
    weakref.finalize(owner, _close, run).atexit = False
    _hook_multiprocessing()
    for older, place in others.items():
        if identity is not None and place == identity and older.is_open:
            older.how_closed = "was closed when this process opened the run again"
            _close(older)


def _close(run: Run) -> None:
    try:
        run.close()
    except ReentryError:
        return  # it is still open, and is closed later
    except Warning:  # a filter made it an error, and a real one that it hid has been reported
        pass
    except BaseException as error:
        _report_loss(run, error)
    _runs.pop(run, None)


def _script_crashed() -> bool:
    """Python also keeps an exception that ended nothing: a callback's, or one at a prompt."""
    trace = getattr(sys, "last_traceback", None)
    if trace is None or trace.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return False
    return is_crash(getattr(sys, "last_value", None))


def _close_all() -> None:
    for run in _runs.copy():
        run.has_crashed |= _script_crashed()
        _close(run)


def _report_loss(run: Run, error: BaseException) -> None:
    exit_status.report(f"closing {run.directory}: {str(error) or type(error).__name__}")


def _hook_multiprocessing() -> None:
    """A child that multiprocessing forked runs its finalisers, but not atexit's handlers."""
    global _hooked_pid
    module = sys.modules.get("multiprocessing")
    if module is not None and module.parent_process() is not None and _hooked_pid != os.getpid():
        from multiprocessing.util import Finalize

        _hooked_pid = os.getpid()
        Finalize(None, _close_all, exitpriority=-sys.maxsize)


# Handlers that are registered after this import run earlier, and can still save.
atexit.register(_close_all)
