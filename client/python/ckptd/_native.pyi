from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

# (name, dtype, shape, data, size_bytes, device, stream), which may go on with (part, offset,
# extent), then with (replica, replicas, replica_group), and then with the order of the axes in
# memory; or (name, alias_of); or (name, dtype, shape, alias_of, view)
_Row: TypeAlias = tuple[object, ...]
# Fields of one of the library's option structs, by name
_Options: TypeAlias = dict[str, int | bytes]

VERSION: str
DTYPES: tuple[str, ...]
MAX_STEP: int

@final
class Reader:
    def info(self) -> tuple[str, int, int, int]:
        """The checkpoint's path, step, commit number and count of ranks."""

    def entries(self) -> list[tuple[str, str | None, str, tuple[int, ...], int]]:
        """Name, alias_of, dtype, shape and size in bytes of each."""

    def kind(self) -> int:
        """The checkpoint's ckptd_kind."""

    def places(self) -> list[tuple[int, str | None, str | None, str | None]]:
        """For each entry: its stock file's format, path and key, and what it is a view of."""

    def verify(self) -> None: ...
    def read(self, rows: Sequence[_Row], /) -> None: ...
    def files(self) -> dict[str, bytes]: ...
    def fall_back(self) -> bool:
        """Move on after a failed read, or raise the final failure. False if no read failed."""

    def close(self) -> None: ...

@final
class Handle:
    def prepare(self, rows: Sequence[_Row], extra_bytes: int, /) -> None: ...
    def save(
        self,
        step: int,
        rows: Sequence[_Row],
        metrics: tuple[tuple[str, float], ...],
        labels: tuple[bytes, ...],
        files: tuple[tuple[bytes, bytes], ...],
        options: _Options,
        deferred: bytes = b"",
        /,
    ) -> None:
        """`deferred` is empty, or has a byte for each row: whether it waits for the fence."""

    def save_file(
        self, rows: Sequence[_Row], metadata: tuple[bytes, ...], target: _Options, /
    ) -> None:
        """`metadata` has each key and then its value."""

    def capture_begin(self, step: int, /) -> str: ...
    def capture_end(
        self,
        metrics: tuple[tuple[str, float], ...],
        labels: tuple[bytes, ...],
        files: tuple[tuple[bytes, bytes], ...],
        options: _Options,
        /,
    ) -> None: ...
    def capture_abandon(self, reason: bytes, /) -> None: ...
    def report_refusal(self, step: int, reason: bytes, /) -> None: ...
    def remove(self, removal: _Options, /) -> int: ...
    def report_crash(self) -> None: ...
    def flush(self) -> None: ...
    def last_ticket(self) -> int:
        """Of the last call to save, which may have raised; 0 if it accepted nothing."""

    def epoch(self) -> int: ...
    def finish_copy(self) -> None: ...
    def fence(self) -> None: ...
    def abandon(self, reason: bytes, /) -> None: ...
    def wait(self, ticket: int, /) -> None: ...
    def restore_begin(self, options: _Options, /) -> Reader: ...
    def restore_end(self, reader: Reader, /) -> None: ...
    def save_state(self, ticket: int, /) -> int: ...
    def stats(self) -> dict[str, int]: ...
    def close(self) -> None:
        """Free the handle without waiting for its saves."""

def open_run(directory: bytes, options: _Options, /) -> Handle: ...
def open_files(title: bytes, options: _Options, /) -> Handle: ...
def audit_hook(handlers: dict[str, Any], /) -> Callable[[str, tuple[Any, ...]], None]:
    """A hook that passes each event on to its handler in that dict, if it has one then."""

def open_reader(path: bytes, options: _Options, /) -> Reader: ...
def list_run(path: bytes, /) -> tuple[dict[str, Any], ...]:
    """Fields of each checkpoint's ckptd_info, by name."""

def prune(path: bytes, options: _Options, /) -> tuple[dict[str, Any], ...]: ...
def export(
    path: bytes, out: bytes, options: _Options, progress: Callable[[int, int], object] | None, /
) -> None: ...
def sum_words(words: int, height: int, width: int, row_sums: int, column_sums: int, /) -> None:
    """The sums that a fingerprint is made of. The first and the last two are host addresses."""

def watch_signals() -> None:
    """Count SIGTERM and SIGUSR1, in front of whatever handlers they have now."""

def unwatch_signals() -> None: ...
def signal_count() -> int: ...
def poll_count() -> int:
    """Grows while a call reads or is in one of the library's bounded waits."""

def fail_at_exit() -> None:
    """Turn an exit status of 0 into 1, after everything else that Python does at exit."""
