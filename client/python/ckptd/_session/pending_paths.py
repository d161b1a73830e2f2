"""The stock files that this process has saved and that are not yet in place.

Whatever this process does to such a path first waits for the save, and raises if that was lost. So
`torch_save(x, "last.pt")` and then `shutil.copy` never give the older file. An audit hook sees
Python's own calls. It has handlers only while a file is pending. `os.stat` raises no audit event,
so it is wrapped meanwhile.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ckptd import _native

# The events whose first one or two arguments are paths, of files or of folders that hold them.
_PATH_COUNTS = {
    **dict.fromkeys(("open", "os.chmod", "os.chown", "os.truncate", "os.utime"), 1),
    **dict.fromkeys(
        ("os.link", "os.rename", "shutil.copyfile", "shutil.copytree", "shutil.move"), 2
    ),
}
_LISTINGS = ("os.listdir", "os.scandir")
_COMMANDS = ("os.exec", "os.posix_spawn", "os.system", "subprocess.Popen")


class Pending(NamedTuple):
    path: str  # with no link in it
    capture_folder: str | None  # in which it has a placeholder meanwhile; None for a lone file
    is_done: Callable[[], bool]  # whether there is nothing left to wait for or to raise
    wait: Callable[[], None]

    @property
    def is_lone(self) -> bool:
        return self.capture_folder is None

    def is_reached_by(self, path: str) -> bool:
        """A capture's folder is hidden, so the folders above it do not show its files."""
        return _is_within(self.path, path) and _is_within(path, self.capture_folder or "/")


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


_pending: list[Pending] = []
_handlers: dict[str, Callable[[str, tuple[Any, ...]], None]] = {}
_stat_names: set[str] = set()
_lock = threading.RLock()
_local = threading.local()


def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _pending.clear()
    _stop_watching()


os.register_at_fork(after_in_child=_forget_in_child)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_native.audit_hook(_handlers))


def add(file: Pending) -> None:
    _install_hook()
    _still_pending()
    with _lock:
        _pending.append(file)
        _handlers.update(dict.fromkeys(_PATH_COUNTS, _before_use))
        _handlers.update(dict.fromkeys(_LISTINGS, _before_listing))
        _handlers.update(dict.fromkeys(_COMMANDS, _before_command))
        _handlers["os.remove"] = _before_removal
        _handlers["shutil.rmtree"] = _before_tree_removal


def _waiting(original: Callable[..., os.stat_result]) -> Callable[..., os.stat_result]:
    @functools.wraps(original)
    def stat(path: Any, *args: Any, **kwargs: Any) -> os.stat_result:
        is_path = isinstance(path, str | bytes | os.PathLike)
        # Resolving the links in a path is no use of the file.
        if (
            is_path
            and os.path.basename(os.fsdecode(path)) in _stat_names
            and not sys._getframe(1).f_code.co_name.endswith("realpath")
        ):
            await_path(path)
        return original(path, *args, **kwargs)

    for takers in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in takers:
            takers.add(stat)
    return stat


_STAT_WRAPPERS: dict[str, Any] = {name: _waiting(getattr(os, name)) for name in ("stat", "lstat")}


def watch_stat(path: str) -> None:
    """Have `os.stat`, and so `os.path.exists` and `tarfile`, wait for this pending file too."""
    with _lock:
        _stat_names.add(os.path.basename(path))
        for name, wrapper in _STAT_WRAPPERS.items():
            if getattr(os, name) is wrapper.__wrapped__:
                setattr(os, name, wrapper)


def _stop_watching() -> None:
    _handlers.clear()
    _stat_names.clear()
    for name, wrapper in _STAT_WRAPPERS.items():
        if getattr(os, name) is wrapper:
            setattr(os, name, wrapper.__wrapped__)


def exist() -> bool:
    return bool(_pending)


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """For a thread that orders its own file calls behind the saves, and must not wait."""
    outer = getattr(_local, "is_unguarded", False)
    _local.is_unguarded = True
    try:
        yield
    finally:
        _local.is_unguarded = outer


def _still_pending() -> list[Pending]:
    with _lock:
        for done in [each for each in _pending.copy() if each.is_done()]:
            with contextlib.suppress(ValueError):  # a signal handler may have come between
                _pending.remove(done)
        if not _pending:
            _stop_watching()
        return _pending.copy()


def _await(concerns: Callable[[Pending], bool]) -> None:
    if not getattr(_local, "is_unguarded", False):
        with unguarded():
            for file in filter(concerns, _still_pending()):
                file.wait()


def _real(path: Any) -> str | None:
    """None for a descriptor, and for what the call itself is about to refuse."""
    try:
        return os.path.realpath(os.fsdecode(path))
    except (TypeError, ValueError, OSError):
        return None


def await_path(path: Any) -> None:
    """Wait for the saves to that file, or to any below that folder."""
    if _pending and (real := _real(path)) is not None:
        _await(lambda file: file.is_reached_by(real))


def _before_use(event: str, arguments: tuple[Any, ...]) -> None:
    for path in arguments[: _PATH_COUNTS[event]]:
        # A folder is opened in order to sync it, or to look at what is in it one by one.
        if event != "open" or not (isinstance(path, int) or os.path.isdir(path)):
            await_path(path)


def _before_listing(_: str, arguments: tuple[Any, ...]) -> None:
    """An import lists the script's folder, where a file may well be pending."""
    caller = sys._getframe().f_back
    if caller is None or caller.f_globals.get("__name__") != "importlib._bootstrap_external":
        real = _real("." if arguments[0] is None else arguments[0])
        _await(lambda file: file.is_lone and os.path.dirname(file.path) == real)


def _may_replace(file: Pending, path: str) -> bool:
    """Whether `path` may be the checkpoint that is rotated out for this one, in any folder."""
    (folder, name), (other_folder, other_name) = os.path.split(file.path), os.path.split(path)
    extension = os.path.splitext(name)[1]
    is_alike = bool(extension) or folder == other_folder or name == other_name
    return file.is_lone and is_alike and extension == os.path.splitext(other_name)[1]


def _before_removal(_: str, arguments: tuple[Any, ...]) -> None:
    if (real := _real(arguments[0])) is not None:
        _await(lambda file: file.path == real or _may_replace(file, real))


def _before_tree_removal(_: str, arguments: tuple[Any, ...]) -> None:
    """It waits before the first file goes, so that an older checkpoint stays whole meanwhile."""

    def concerns(file: Pending) -> bool:
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(real) for name in names)
        return file.is_reached_by(real) or (
            file.is_lone and any(_may_replace(file, path) for path in paths)
        )

    if real := _real(arguments[0]) or "":
        _await(concerns)


def _before_command(_: str, arguments: tuple[Any, ...]) -> None:
    """Any command may use a lone file. A capture's folder is hidden, so it must be named."""
    command = repr(arguments[:2])
    _await(lambda file: file.is_lone or any(name in command for name in file.path.split("/")[-2:]))
