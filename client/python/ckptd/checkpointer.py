"""The object that a training loop talks to."""

import contextlib
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal

from ckptd import _native, arguments, names, objects
from ckptd.encoding import Encoder
from ckptd.errors import EmptyError, InvalidError
from ckptd.loading import Restore
from ckptd.run import ALL_SAVES, Run, Save, State, Stats

_BUNDLED_DAEMON = os.path.join(os.path.dirname(os.path.abspath(_native.__file__)), "bin", "ckptd")


def _daemon_path() -> bytes:
    """Empty where the library should choose."""
    if os.environ.get("CKPTD_DAEMON") or not os.path.exists(_BUNDLED_DAEMON):
        return b""
    return os.fsencode(_BUNDLED_DAEMON)


@dataclass(frozen=True)
class Preparation:
    """What `Checkpointer.prepare` found and reserved."""

    # With one slot, a save waits until the one before it is on disk.
    mode: Literal["double-buffered", "single-buffered"]
    state_bytes: int  # that exist now
    future_bytes: int  # the estimate of optimizer state to come
    slots: int
    slot_bytes: int  # the size of each


class Ticket:
    """One accepted save."""

    def __init__(self, checkpointer: "Checkpointer", save: Save, step: int) -> None:
        self.step = step
        self._checkpointer = checkpointer
        self._save = save

    @property
    def state(self) -> State:
        """Where the save stands: "accepted", "staged", "durable" or "failed". It never blocks."""
        return self._checkpointer._run.state(self._save)

    def wait(self) -> None:
        """Return once the save is durable, or raise its failure."""
        self._checkpointer._run.wait(self._save)

    def __repr__(self) -> str:
        return f"<ckptd.Ticket for step {self.step}>"


class Checkpointer:
    """Saves and restores the run in `dir`, which is created if need be.

    `keep_last` prunes all but the newest so many checkpoints; by default all are kept. `codec` is
    "auto", "lz4" or "none". Any wait fails after `timeout` seconds without progress.

    Use it in a `with` block, or call `close`: only then is a failure of the last save raised.
    """

    def __init__(
        self,
        dir: arguments.Path,
        keep_last: int | None = None,
        *,
        codec: Literal["auto", "lz4", "none"] = "auto",
        timeout: float = 300,
    ) -> None:
        directory = arguments.path(dir)
        handle = _native.open_run(
            directory,
            _daemon_path(),
            arguments.timeout_ms(timeout),
            arguments.keep_last(keep_last),
            arguments.codec(codec),
        )
        self._run = Run(handle, os.fsdecode(directory))
        weakref.finalize(self, self._run.close_and_log)  # when it is collected, or at exit

    def prepare(self, state: Any) -> Preparation:
        """Refuse an unsavable state now, and warm the slots so that the first save is fast."""

        def work() -> Preparation:
            encoder = Encoder(state)
            future_bytes = sum(handler.future_bytes(item) for handler, item in encoder.objects)
            self._run.handle.prepare(encoder.table.rows, future_bytes)
            stats = self._run.stats()
            return Preparation(
                "double-buffered" if stats.slots > 1 else "single-buffered",
                encoder.table.size_bytes,
                future_bytes,
                stats.slots,
                stats.slot_bytes,
            )

        return self._run.exclusive(work)

    def save(self, step: int, state: Any, metrics: Mapping[str, Any] | None = None) -> Ticket:
        """Copy the state and hand it to the daemon. The state may be changed once this returns.

        `metrics` are numbers or one-element tensors. If an earlier save failed and nothing has
        reported that yet, this one is accepted and then raises that failure.
        """
        step, pairs = arguments.step(step), arguments.metrics(metrics)
        save = self._run.exclusive(lambda: self._run.save(step, Encoder(state).table, pairs))
        return Ticket(self, save, step)

    def restore(self, state: Any, step: int | None = None, strict: bool = True) -> int | None:
        """Restore `state` in place. Returns the step, or None if nothing was saved yet.

        The default step is the latest that is not damaged. Keys, shapes and dtypes are checked
        before anything is changed. With `strict=False`, what does not fit is warned about and
        left as it is.
        """
        wanted = arguments.optional_step(step)
        if not isinstance(state, dict | list | tuple) and objects.handler_for(state) is None:
            raise InvalidError(
                f"cannot restore into a {names.of_type(state)}; pass a dict, a list or an object "
                "with state_dict and load_state_dict"
            )

        def work() -> int | None:
            try:
                reader = self._run.handle.restore_begin(wanted)
            except EmptyError:
                if wanted is None:
                    return None
                raise
            with contextlib.closing(reader):
                Restore(reader, state, strict).run()
                self._run.handle.restore_end(reader)
                return reader.info()[1]

        return self._run.exclusive(work)

    def fence(self) -> None:
        """Return once no save reads the state's tensors any more. It does not wait for the disk."""
        self._run.exclusive(self._run.handle.fence)

    def wait(self) -> None:
        """Return once every save is durable. Raises a failure that was not reported before."""
        self._run.exclusive(lambda: self._run.handle.wait(ALL_SAVES))

    @property
    def stats(self) -> Stats:
        """The counters now, or as they were at `close`. It never blocks."""
        return self._run.stats()

    def close(self) -> None:
        """Wait like `wait`, then let go of the run whatever the result. Closing twice is fine."""
        self._run.close()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self._run.close()
        else:
            self._run.close_and_log()

    def __repr__(self) -> str:
        return f"<ckptd.Checkpointer of {self._run.directory!r}>"
