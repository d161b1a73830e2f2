"""Opening and restoring with several ranks: every step succeeds on all of them, or on none."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol

from ckptd import _native
from ckptd._session.process_group import Ranks
from ckptd._session.restore import Restore
from ckptd._session.validation import Options
from ckptd.errors import DamagedError, EmptyError, InvalidError, NotFoundError, warn

_MOST_RESTARTS = 100  # after a writer has pruned what was chosen


def open_run(ranks: Ranks, settings: Callable[[], tuple[bytes, Options]]) -> _native.Handle:
    """Rank 0 takes the epoch, and the others join it. `settings` checks the arguments."""
    handles: list[_native.Handle] = []

    def open_as(rank: int, epoch: int) -> int:
        directory, options = settings()
        options |= {"rank": rank, "world_size": ranks.size, "epoch": epoch}
        handles.append(_native.open_run(directory, options))
        return handles[0].epoch()

    what = "open the Checkpointer"
    ranks.rendezvous(what)
    try:
        epoch = ranks.run_on_all(what, lambda: settings() if ranks.rank else open_as(0, 0))
        ranks.run_on_all(what, lambda: open_as(ranks.rank, epoch) if ranks.rank else None)
    except BaseException:
        for handle in handles:
            handle.close()
        raise
    return handles[0]


class CheckpointSource(Protocol):
    """Where a restore gets its readers: a run's handle, or a path that is read without a lock."""

    def restore_begin(self, options: Options, /) -> _native.Reader: ...

    def restore_end(self, reader: _native.Reader, /) -> None:
        """The reader's checkpoint has been restored."""


class JointRestore:
    """Rank 0 chooses the checkpoint. If any rank finds it damaged, all take an older one.

    If any finds it pruned, rank 0 chooses again.
    """

    def __init__(
        self, ranks: Ranks, source: CheckpointSource, request: Callable[[], tuple[Options, Restore]]
    ) -> None:
        """`request` checks the arguments."""
        self._ranks = ranks
        self._source = source
        self._request = request
        self._options: Options = {}
        self._may_be_empty = True
        self._restore: Restore
        self._reader: _native.Reader | None = None

    def run(self) -> int | None:
        """The step, or None if nothing was saved yet."""
        asked = self._ranks.run_on_all("call restore", self._take_request)
        with self._restore.guarded():
            try:
                return self._run(asked)
            finally:
                self._close_reader()

    def run_or_raise(self) -> int:
        """As `run`, but a source with no checkpoint raises EmptyError."""
        self._may_be_empty = False
        step = self.run()
        assert step is not None
        return step

    def _take_request(self) -> Options:
        self._options, self._restore = self._request()
        return self._options

    def _run(self, asked: Options) -> int | None:
        chosen = self._ranks.run_on_all("choose a checkpoint", lambda: self._choose(asked, 0))
        if chosen is None:
            return None
        before_commit = restarts = 0
        while (failure := self._attempt(*chosen)) is not None:
            self._close_reader()
            if isinstance(failure, DamagedError):
                before_commit = chosen[2]
                chosen = self._fall_back(asked, chosen, failure)
                continue
            restarts += 1
            choose = functools.partial(self._choose, asked, before_commit)
            chosen = self._ranks.run_on_all("choose another checkpoint", choose)
            if chosen is None or restarts > _MOST_RESTARTS:
                raise failure
        self._ranks.run_on_all(f"load {chosen[0]} into their objects", self._finish)
        return int(chosen[1])

    def _choose(self, asked: Options, before_commit: int) -> tuple[str, int, int] | None:
        if asked != self._options:
            raise InvalidError("restore was given another step or healthy than on rank 0")
        if self._ranks.rank != 0:
            return None
        try:
            self._reader = self._source.restore_begin(asked | {"before_commit": before_commit})
        except EmptyError:
            if "step" in asked or before_commit or not self._may_be_empty:
                raise
            return None
        return self._reader.info()[:3]

    def _attempt(self, path: str, step: int, commit: int) -> DamagedError | NotFoundError | None:
        def check() -> None:
            options: Options = {"commit": commit, "has_step": True, "step": step}
            self._reader = self._reader or self._source.restore_begin(options)
            self._restore.check(self._reader)

        try:
            self._ranks.run_on_all(f"compare {path} with their state", check)
            self._restore.check_across_ranks()
            self._ranks.run_on_all(f"read {path}", self._restore.read)
        except (DamagedError, NotFoundError) as error:
            if isinstance(error, DamagedError) and ("step" in self._options or not commit):
                raise
            return error.with_traceback(None)  # its frames hold the attempt's tensors
        return None

    def _fall_back(self, asked: Options, chosen: Any, damage: DamagedError) -> Any:
        def choose() -> Any:
            older = self._choose(asked, chosen[2])
            warn(f"step {chosen[1]} is damaged, so all ranks go back to an older one: {damage}")
            return older

        try:
            return self._ranks.run_on_all("choose an older checkpoint", choose)
        except DamagedError as error:
            raise DamagedError(f"{error}; of step {chosen[1]}: {damage}") from None

    def _finish(self) -> None:
        assert self._reader is not None
        self._restore.finish()
        self._source.restore_end(self._reader)

    def _close_reader(self) -> None:
        if self._reader is not None:
            with contextlib.closing(self._reader):
                self._reader = None
