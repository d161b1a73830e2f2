"""Exceptions and warnings. The extension calls `from_code` and `warn`.

Their texts hold paths and names from anywhere, so every control character in them is escaped, a
newline too. A message of several lines is written with `LINE_BREAK`, `listing` or `quote`.
"""

import re
import sys
import warnings
from collections.abc import Iterable
from typing import Any

# A lone surrogate, which no path, stored name or message of the library can hold.
LINE_BREAK = "\ud80a"

# What ckptctl escapes: controls, characters that break or reorder lines, and broken UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def _escape(match: re.Match[str]) -> str:
    character = match[0]
    if character == LINE_BREAK:
        return "\n"
    is_raw_byte = "\udc80" <= character <= "\udcff"
    encoded = character.encode(errors="surrogateescape" if is_raw_byte else "surrogatepass")
    return "".join(f"\\x{byte:02x}" for byte in encoded)


def printable(message: str) -> str:
    """The message as it is shown."""
    return _UNPRINTABLE.sub(_escape, message)


def listing(lines: Iterable[str]) -> str:
    """Indented lines, for the end of a message."""
    return "".join(f"{LINE_BREAK}  {line}" for line in lines)


def quote(error: "Error") -> str:
    """An error's text for use in another message, where it keeps its lines."""
    return str(error).replace("\n", LINE_BREAK)


class Error(Exception):
    """The base of all errors. `code` is the stable name that C and the socket use."""

    code = "error"

    def __init__(self, *args: object) -> None:
        super().__init__(*(printable(each) if isinstance(each, str) else each for each in args))

    def __reduce__(self) -> tuple[Any, ...]:
        """The text is set again afterwards, since `__init__` would escape its lines."""
        return (type(self), self.args, {**vars(self), "args": self.args})


class InvalidError(Error, ValueError):
    """A bad argument. Nothing was done."""

    code = "invalid"


class UnsavableError(InvalidError, TypeError):
    """The state holds something that cannot be saved. The message gives its key path."""


class ReentryError(Error, RuntimeError):
    """A Checkpointer was called from inside one of its own calls, as by a signal handler."""

    code = "invalid"


class LimitError(Error, ValueError):
    """Too many tensors or metrics, or one that is too large."""

    code = "limit"


class StorageError(Error, OSError):
    """The operating system reported a failure."""

    code = "io"


class NoSpaceError(StorageError):
    """The disk or the quota is full."""

    code = "no_space"


class DeniedError(StorageError, PermissionError):
    """No permission."""

    code = "denied"


class NotFoundError(Error, FileNotFoundError):
    """No such path or step."""

    code = "not_found"


class EmptyError(NotFoundError):
    """Nothing was saved yet."""

    code = "empty"


class NoMemoryError(Error, MemoryError):
    """An allocation failed, or the memory budget is used up."""

    code = "no_memory"


class DamagedError(Error):
    """Stored bytes are proven wrong."""

    code = "damaged"


class UnsupportedError(Error):
    """This needs a newer release, or something that is not offered."""

    code = "unsupported"


class MismatchError(Error, ValueError):
    """The checkpoint does not fit the state."""

    code = "mismatch"


class LockedError(Error):
    """Another live job writes this run."""

    code = "locked"


class FencedError(Error):
    """A newer job took the run over, or its directory is gone."""

    code = "fenced"


class DaemonError(Error, ConnectionError):
    """The daemon cannot be reached or started."""

    code = "daemon"


class ProtocolError(Error):
    """A malformed message or slot."""

    code = "protocol"


class WaitTimeoutError(Error, TimeoutError):
    """A wait made no progress for `timeout` seconds."""

    code = "timeout"


class CudaError(Error, RuntimeError):
    """The CUDA runtime is missing or reported a failure."""

    code = "cuda"


class ClosedError(Error, ValueError):
    """The Checkpointer is closed, or belongs to another process."""

    code = "closed"


class RanksError(Error):
    """Another rank failed or did not take part, or the ranks do not share the directory."""

    code = "ranks"


class CheckpointWarning(UserWarning):
    """Something that the user should know, though the call goes on."""


_BY_CODE: dict[str, type[Error]] = {
    kind.code: kind
    for kind in (
        ClosedError,
        CudaError,
        DaemonError,
        DamagedError,
        DeniedError,
        EmptyError,
        FencedError,
        InvalidError,
        LimitError,
        LockedError,
        MismatchError,
        NoMemoryError,
        NoSpaceError,
        NotFoundError,
        ProtocolError,
        RanksError,
        StorageError,
        UnsupportedError,
        WaitTimeoutError,
    )
}


def from_code(message: str, code: str) -> Error:
    """The exception for a failure that the library reported."""
    error = _BY_CODE.get(code, Error)(message)
    error.code = code
    return error


def warn(message: str) -> None:
    """Issue a CheckpointWarning that points at the first caller outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ckptd."):
        level, frame = level + 1, frame.f_back
    warnings.warn(printable(message), CheckpointWarning, stacklevel=level)
