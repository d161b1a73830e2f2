"""A process that lost a save does not exit with 0, unless its script was handed that failure.

A failure that is raised and caught is the script's business. One that takes any other way ends up
here: it could only be logged or warned of, another exception took its place, or it was raised where
Python merely prints it, as in a thread.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ckptd import _native, errors

_MARK = "_is_of_a_save"

_failed_pid = 0


def report(cause: str) -> None:
    """Print the cause, and have the process exit with 1 instead of 0."""
    lines = [cause]
    if _failed_pid != os.getpid():
        lines.append("no call could raise this to the script, so the exit status will not be 0")
    _fail_at_exit()
    with contextlib.suppress(OSError, ValueError):  # standard error may be closed
        for line in lines:
            print(f"ckptd: {errors.printable(line)}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """The extension calls this with a failure that the library can only warn of."""
    errors.warn(message)  # which raises, if a filter says so
    if _failed_pid != os.getpid():
        report(message)


@contextlib.contextmanager
def raising() -> Iterator[None]:
    """Around calls that may raise the failure of a save, which the library does only once."""
    handled = sys.exc_info()[1]
    try:
        yield
    except errors.Error as error:
        setattr(error, _MARK, True)
        _watch_uncaught()
        raise
    except BaseException as error:
        hidden = error.__context__
        if isinstance(hidden, errors.Error) and hidden is not handled:
            report(str(hidden))
        raise


def _watch_uncaught() -> None:
    """Python prints what a thread, exit handler or finaliser raises, and still exits with 0."""
    threading.excepthook = _watching(threading.excepthook, lambda args: args.exc_value)
    sys.unraisablehook = _watching(sys.unraisablehook, lambda args: args.exc_value)
    sys.excepthook = _watching(sys.excepthook, lambda _kind, error, _trace: error)


def _watching(hook: Callable[..., Any], error_in: Callable[..., Any]) -> Callable[..., Any]:
    if getattr(hook, "__module__", None) == __name__:
        return hook

    def watch(*arguments: Any) -> Any:
        if getattr(error_in(*arguments), _MARK, False):
            _fail_at_exit()
        return hook(*arguments)

    return watch


def _fail_at_exit() -> None:
    global _failed_pid
    pid, real_exit = os.getpid(), os._exit
    if _failed_pid == pid:
        return
    _failed_pid = pid
    _native.fail_at_exit()

    def exit_with_failure(status: int) -> NoReturn:
        real_exit(status % 256 or int(os.getpid() == pid))

    os._exit = exit_with_failure  # multiprocessing ends a forked child so, and offers no hook
