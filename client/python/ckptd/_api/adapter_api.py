"""What adapters need of a Checkpointer beyond its public methods."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ckptd import _plugins
from ckptd._api.checkpointer import Checkpointer
from ckptd._api.ticket import Ticket
from ckptd._session import capture, fence, validation
from ckptd._session.process_group import Ranks
from ckptd._session.restore import Restore
from ckptd._state import gc_pause
from ckptd.errors import DamagedError, NotFoundError


class AdapterCheckpointer(Checkpointer):
    """A Checkpointer whose framework, and not the user's loop, decides when to load and close."""

    @property
    def ranks(self) -> Ranks:
        return self._ranks

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def timeout_s(self) -> float:
        return self._timeout_s

    @property
    def is_open(self) -> bool:
        """False once it is closed, and in any process but the one that opened it."""
        return self._run.is_open

    def save_named(
        self,
        step: int,
        state: Any,
        name: str | None,
        *,
        second_name: str | None = None,
        joins_folder: bool = False,
        metrics: Mapping[str, Any] | None = None,
        labels: Iterable[str] | None = None,
        files: Mapping[str, bytes | str] | None = None,
        sources: Sequence[Any] = (),
    ) -> Ticket:
        """`save`, with the further options of the library's ckptd_save_options."""
        naming = functools.partial(validation.naming, name, second_name, joins_folder)
        return self._save(step, state, metrics, labels, files, sources, naming)

    @contextlib.contextmanager
    def capture_named(
        self,
        step: int,
        name: str | None,
        key_of: Callable[[str], str | None],
        *,
        second_name: str | None = None,
        joins_folder: bool = False,
        metrics: Mapping[str, Any] | None = None,
        labels: Iterable[str] | None = None,
    ) -> Iterator[str]:
        """`capture`. `key_of` gives the key of a stock file's path in it, as in `Capture`."""
        naming = functools.partial(validation.naming, name, second_name, joins_folder)
        with self._capture(step, metrics, labels, naming) as folder:
            current = capture.current()
            assert current is not None
            current.key_of = key_of
            yield folder

    def prepare_capture(self, sample: Any, size_bytes: int) -> None:
        """Warm the slots for captures of this size, from the device of the tensor `sample`."""
        capture.watch_stock_calls()
        rows = _plugins.TORCH_ZIP.load("torch").split(sample, self._timeout_s).table.rows
        self._run.fenced(lambda: self._run.handle.prepare(rows, size_bytes))

    def remove_displaced(self, name: str) -> Ticket:
        """Queue the removal of the checkpoints that have lost `name` to a later one."""
        removal = validation.removal(name, False) | {"displaced": True}
        return Ticket(self, self._run, self._run.exclusive(lambda: self._run.remove(removal)), None)

    def release(
        self,
        name: str,
        keep_last: int | None = None,
        keep_every: int | None = None,
        *,
        displaced: bool = False,
    ) -> Ticket:
        """Queue a removal with the library's `releases`: the name goes, and retention the rest."""
        removal = validation.removal(name, False)
        removal |= validation.retention(keep_last, keep_every, None)
        removal |= {"releases": True, "displaced": displaced}
        return Ticket(self, self._run, self._run.exclusive(lambda: self._run.remove(removal)), None)

    def continue_from(self, commit: int, was_latest: bool) -> None:
        """Join the lineage of a member that was loaded, as `restore` would have, if it is there."""
        # Newer ones than the latest were damaged, and must not count towards keep_last.
        options: validation.Options = (
            {"before_commit": commit + 1} if was_latest else {"commit": commit}
        )

        def join() -> None:
            handle = self._run.handle
            with (
                contextlib.suppress(NotFoundError, DamagedError),
                contextlib.closing(handle.restore_begin(options)) as reader,
            ):
                handle.restore_end(reader)

        self._run.fenced(join)

    def restore_from(self, path: str, state: Any, strict: bool) -> None:
        """Restore just this checkpoint, which may be of any run. The lineage stays as it is."""
        ranks = self._ranks
        restore = Restore(state, strict, self._allow_pickle, ranks)

        with contextlib.ExitStack() as readers, restore.guarded(), gc_pause.paused():

            def check() -> None:
                reader = fence.open_reader(validation.path(path), {"rank": ranks.rank})
                readers.callback(reader.close)
                restore.check(reader)

            ranks.run_on_all(f"compare {path} with their state", check)
            restore.check_across_ranks()
            ranks.run_on_all(f"read {path}", restore.read)
            ranks.run_on_all(f"load {path} into their objects", restore.finish)

    def note_crash(self) -> None:
        """Monitors are told, when the run closes, that the training crashed."""
        self._run.has_crashed = True

    def close_after(self, cause: BaseException) -> None:
        """`close` while `cause` is being raised. A failure is logged, and fails the exit."""
        self._run.close_after(cause)
