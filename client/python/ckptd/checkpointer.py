"""The object that a training loop talks to."""

import contextlib
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal

from ckptd import _native, arguments, collector, live, names
from ckptd.arrays import Table
from ckptd.encoding import Encoder
from ckptd.errors import EmptyError, InvalidError, warn
from ckptd.loading import Restore
from ckptd.objects import Handler
from ckptd.run import ALL_SAVES, Run, Save, State, Stats

_BUNDLED_DAEMON = os.path.join(os.path.dirname(os.path.abspath(_native.__file__)), "bin", "ckptd")
_MOST_FUNCTIONS_SHOWN = 10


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
    `allow_pickle` pickles what cannot be saved otherwise, and lets a restore unpickle it.

    Use it in a `with` block, or call `close`: only then is a failure of the last save raised.
    A copy that is pickled or forked into another process is inert.
    """

    def __init__(
        self,
        dir: arguments.Path,
        keep_last: int | None = None,
        *,
        codec: Literal["auto", "lz4", "none"] = "auto",
        timeout: float = 300,
        allow_pickle: bool = False,
    ) -> None:
        self._allow_pickle = arguments.flag("allow_pickle", allow_pickle)
        self._warned: set[str] = set()
        directory = arguments.path(dir)
        handle = _native.open_run(
            directory,
            _daemon_path(),
            arguments.timeout_ms(timeout),
            arguments.keep_last(keep_last),
            arguments.codec(codec),
        )
        self._run = Run(handle, os.fsdecode(directory), os.getpid())
        weakref.finalize(self, self._run.close_and_log)  # when it is collected, or at exit

    def _encode(self, state: Any) -> tuple[Table, list[tuple[Handler, Any]]]:
        """Each thing that is not saved in full is warned about once."""
        encoder = Encoder(state, self._allow_pickle)
        messages = [caveat for caveat in encoder.caveats if caveat not in self._warned]
        self._warned.update(messages)
        if functions := [pair for pair in encoder.functions if pair[1] not in self._warned]:
            self._warned.update(name for _, name in functions)
            shown = functions[:_MOST_FUNCTIONS_SHOWN]
            messages.append(
                "functions and classes are saved by name only; restore keeps the live ones, and "
                "load gives a ckptd.Placeholder: "
                + ", ".join(f"{names.show(path)} ({name})" for path, name in shown)
                + (", ..." if len(shown) < len(functions) else "")
            )
        for message in messages:
            warn(message)
        return encoder.table, encoder.objects

    def prepare(self, state: Any) -> Preparation:
        """Refuse an unsavable state now, and warm the slots so that the first save is fast."""

        def work() -> Preparation:
            with collector.paused():
                table, stateful = self._encode(state)
            future_bytes = sum(handler.future_bytes(item) for handler, item in stateful)
            self._run.handle.prepare(table.rows, future_bytes)
            stats = self._run.stats()
            return Preparation(
                "double-buffered" if stats.slots > 1 else "single-buffered",
                table.size_bytes,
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

        def work() -> Save:
            with collector.paused():
                return self._run.save(step, self._encode(state)[0], pairs)

        return Ticket(self, self._run.exclusive(work), step)

    def restore(self, state: Any, step: int | None = None, strict: bool = True) -> int | None:
        """Restore `state` in place. Returns the step, or None if nothing was saved yet.

        The default step is the latest that is not damaged. Keys, shapes and dtypes are checked
        before anything is changed. With `strict=False`, what does not fit is warned about and
        left as it is. The checkpoint may have top-level keys that `state` lacks.
        """
        wanted = arguments.optional_step(step)
        if not isinstance(state, tuple) and not live.can_be_refilled(state):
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
            with contextlib.closing(reader), collector.paused():
                Restore(reader, state, strict, self._allow_pickle).run()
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
