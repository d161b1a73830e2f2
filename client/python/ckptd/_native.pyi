from collections.abc import Sequence
from typing import TypeAlias, final

# (name, dtype, shape, data, size_bytes, device, stream), the same with the start and count of a
# range of elements, or (name, alias_of)
_Row: TypeAlias = tuple[object, ...]

VERSION: str
DTYPES: tuple[str, ...]
MAX_STEP: int

@final
class Reader:
    def info(self) -> tuple[str, int]:
        """The checkpoint's path and step."""

    def entries(self) -> list[tuple[str, str | None, str, tuple[int, ...], int]]:
        """Name, alias_of, dtype, shape and size in bytes of each."""

    def read(self, rows: Sequence[_Row], /) -> None: ...
    def fall_back(self) -> bool:
        """Move on after a failed read, or raise the final failure. False if no read failed."""

    def close(self) -> None: ...

@final
class Handle:
    def prepare(self, rows: Sequence[_Row], extra_bytes: int, /) -> None: ...
    def save(
        self, step: int, rows: Sequence[_Row], metrics: tuple[tuple[str, float], ...], /
    ) -> None: ...
    def last_ticket(self) -> int:
        """Of the last call to save, which may have raised; 0 if it accepted nothing."""

    def fence(self) -> None: ...
    def wait(self, ticket: int, /) -> None: ...
    def restore_begin(self, step: int | None, /) -> Reader: ...
    def restore_end(self, reader: Reader, /) -> None: ...
    def save_state(self, ticket: int, /) -> int: ...
    def stats(self) -> dict[str, int]: ...
    def close(self) -> None:
        """Free the handle without waiting for its saves."""

def open_run(
    directory: bytes, daemon_path: bytes, timeout_ms: int, keep_last: int, codec: int, /
) -> Handle:
    """An empty daemon_path leaves the choice to the library."""

def open_reader(path: bytes, step: int | None, /) -> Reader: ...
def list_run(path: bytes, /) -> list[tuple[str, int, str | None]]:
    """Path, step and problem of each checkpoint."""
