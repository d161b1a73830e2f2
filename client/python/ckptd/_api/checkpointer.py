"""The object that a training loop talks to."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Final, Literal

from ckptd import _native, _plugins
from ckptd._api.ticket import Ticket
from ckptd._session import capture, collective, shutdown, validation
from ckptd._session.fence import Deferred, deferrable, fence_all
from ckptd._session.process_group import find_ranks
from ckptd._session.restore import Restore, Verification, check_target
from ckptd._session.session import ALL_SAVES, Run, Save, Stats
from ckptd._state import arrays, gc_pause, handlers, model_info, names
from ckptd._state.encoder import Encoder
from ckptd.errors import EmptyError, Error, InvalidError, UnsavableError, UnsupportedError, warn

_MOST_FUNCTIONS_SHOWN = 10
_NO_STEP = -1
_NOTHING_DEFERRED = (
    "overlap=True has no effect on this save, which copies everything in the call. Only the "
    "contiguous parameters and state of a torch optimizer that changes them in `step` alone can "
    "wait, and only if the state has no CUDA array of another library; put the optimizer itself "
    "in the state, or name it in sources="
)
_MODES: Final = ("single-buffered", "double-buffered")


@dataclass(frozen=True)
class Preparation:
    """What `Checkpointer.prepare` found and reserved."""

    # With one slot, a save waits until the one before it is on disk. In windows, until it is
    # on disk itself.
    mode: Literal["double-buffered", "single-buffered", "windowed"]
    state_bytes: int  # that exist now
    future_bytes: int  # the estimate of optimizer state to come
    slots: int
    slot_bytes: int  # the size of each


class Checkpointer:
    """Saves and restores the run in `dir`, which is created if need be.

    By default all checkpoints are kept. Otherwise those stay that are among the `keep_last` newest,
    at a multiple of `keep_every`, or the best by a metric, as in `keep_best=("loss", "min", 2)`.
    With `overlap`, the parameters and state of the state's optimizers are copied after `save` has
    returned, and the next optimizer step waits for that; leave them alone until then, or `fence`.
    `on_busy` is what a save does when no slot is free, and `on_error` what it does with an earlier
    save's failure. Any wait fails after `timeout` seconds without progress.
    `allow_pickle` pickles what cannot be saved otherwise, and lets a restore unpickle it.

    Under torch.distributed, every rank of `process_group` (by default, all) makes the same calls.
    Opening, `restore` and `should_stop` wait for the other ranks, and `save` does not. With
    `distributed=False` this process saves alone.

    Use it in a `with` block, or call `close`: only then is a failure of the last save raised.
    A copy that is pickled or forked into another process is inert.
    """

    def __init__(
        self,
        dir: validation.Path,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: validation.KeepBest | None = None,
        codec: Literal["auto", "lz4", "none"] = "auto",
        overlap: bool = False,
        *,
        on_busy: Literal["wait", "skip"] = "wait",
        on_error: Literal["raise", "warn"] = "raise",
        timeout: float = 300,
        allow_pickle: bool = False,
        process_group: Any = None,
        distributed: bool = True,
    ) -> None:
        timeout_ms = validation.timeout_ms(timeout)
        distributed = validation.flag("distributed", distributed)
        self._ranks = find_ranks(process_group, distributed, timeout_ms / 1000)
        self._allow_pickle = allow_pickle
        self._timeout_s = timeout_ms / 1000
        self._warned: set[str] = set()
        self._stopping = False
        self.last_capture: Ticket | None = None  # of the latest capture that has ended
        self._missed_steps: set[int] = set()  # that this rank failed to save, and others may have

        def settings() -> tuple[bytes, validation.Options]:
            validation.flag("allow_pickle", allow_pickle)
            validation.flag("overlap", overlap)
            fence_all()  # of a run that this one takes over
            return validation.path(dir), {
                **validation.retention(keep_last, keep_every, keep_best),
                "codec": validation.choice("codec", codec, validation.CODECS),
                **validation.handle_options(on_busy, on_error, timeout),
            }

        _plugins.preload()
        if self._ranks.size > 1:
            handle = collective.open_run(self._ranks, settings)
        else:
            handle = _native.open_run(*settings())
        self._run = Run(handle, os.fsdecode(validation.path(dir)), os.getpid(), overlap)
        self._run.has_retention = any(
            each is not None for each in (keep_last, keep_every, keep_best)
        )
        shutdown.register(self, self._run)

    def _encode(
        self, state: Any, files: model_info.Files = (), *, is_save: bool = True
    ) -> tuple[Encoder, model_info.Files]:
        """The files gain the configs. Each thing that is not saved in full is warned about once."""
        encoder = Encoder(state, self._allow_pickle, self._ranks.writers, self._timeout_s)
        self._check_overlap(encoder)
        files, left_out = model_info.with_configs(files, encoder.models)
        if encoder.unresumable and not self.stats.saves_accepted:
            raise UnsavableError(f"cannot save {encoder.unresumable[0]}")
        # Later, a refusal would cost saves that the remedy makes good.
        notices = [*encoder.warnings, *encoder.unresumable, *left_out]
        for handler, item, path in encoder.objects if is_save else ():
            if (warning := handler.save_warning(item)) is not None:
                notices.append(f"{names.show(path)} {warning}")
        messages = [text for text in notices if text not in self._warned]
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
        return encoder, files

    def _check_overlap(self, encoder: Encoder) -> None:
        for handler, _, _ in encoder.objects if self._run.fence is not None else ():
            if handler.overlap_refusal is not None:
                raise UnsupportedError(f"overlap=True is refused, since {handler.overlap_refusal}")

    def _deferred(self, encoder: Encoder, sources: Sequence[Any]) -> Deferred | None:
        if self._run.fence is None:
            return None
        deferred = deferrable(encoder.table, [*(each.value for each in encoder.objects), *sources])
        if deferred is None and _NOTHING_DEFERRED not in self._warned:
            self._warned.add(_NOTHING_DEFERRED)
            warn(_NOTHING_DEFERRED)
        return deferred

    def prepare(self, state: Any) -> Preparation:
        """Refuse an unsavable state now, and make its first save or capture as fast as the rest."""

        def work() -> Preparation:
            capture.watch_stock_calls()
            with gc_pause.paused():
                encoder = self._encode(state, is_save=False)[0]
            table, stateful = encoder.table, encoder.objects
            future_bytes = sum(handler.future_bytes(item) for handler, item, _ in stateful)
            self._run.handle.prepare(table.rows, future_bytes)
            stats = self._run.stats()
            return Preparation(
                "windowed" if stats.windowed else _MODES[stats.slots > 1],
                table.size_bytes,
                future_bytes,
                stats.slots,
                stats.slot_bytes,
            )

        return self._run.fenced(work)

    def save(
        self,
        step: int,
        state: Any,
        metrics: Mapping[str, Any] | None = None,
        persist: bool = True,
        *,
        name: str | None = None,
        labels: str | Iterable[str] | None = None,
        files: Mapping[str, bytes | str] | None = None,
        sources: Sequence[Any] = (),
    ) -> Ticket:
        """Copy the state and hand it to the daemon. Without overlap it may then be changed at once.

        `name` is that of the checkpoint's folder, by default like "000042-step-1000". `metrics` are
        numbers or one-element tensors. `labels` become symbolic links in the run, and `files`
        lie in the checkpoint's folder as they are. With `persist=False` the save stays in memory
        until a later one supersedes it, and is written out if this process closes or dies first.
        `sources` tells `overlap` of the modules and optimizers whose state dicts are in the state.

        If an earlier save failed and nothing has reported that yet, this one is accepted and then
        raises that failure, or warns of it under `on_error="warn"`.
        """

        def options() -> validation.Options:
            return validation.naming(name) | {
                "memory_only": not validation.flag("persist", persist)
            }

        return self._save(step, state, metrics, labels, files, sources, options)

    def _save(
        self,
        step: int,
        state: Any,
        metrics: Mapping[str, Any] | None,
        labels: str | Iterable[str] | None,
        files: Mapping[str, bytes | str] | None,
        sources: Sequence[Any],
        options: Callable[[], validation.Options],
    ) -> Ticket:
        """`options` checks the other arguments."""
        began_ns = time.monotonic_ns()
        step = self._checked_step(step)
        was_missed = step in self._missed_steps
        if self._ranks.size > 1:
            self._missed_steps.add(step)

        def gather() -> tuple[Encoder, validation.Extras, Deferred | None]:
            extras = validation.Extras(
                validation.metrics(metrics),
                validation.labels(labels),
                validation.files(files),
                options() | {"began_ns": began_ns},
            )
            handlers.check_sources(sources)
            encoder, all_files = self._encode(state, extras.files)
            if was_missed:
                raise InvalidError(
                    f"an earlier save of step {step} raised on this rank, so this one could be "
                    "joined with the other ranks' parts of that one; save another step"
                )
            arrays.await_pinned(encoder.table.host_arrays, self._timeout_s)
            return encoder, extras._replace(files=all_files), self._deferred(encoder, sources)

        def work() -> Save:
            try:
                encoder, extras, deferred = gather()
            except Exception as error:
                self._run.report_refusal(step, error)
                raise
            try:
                if deferred is None:
                    return self._run.save(step, encoder.table, extras)
                return self._run.save_deferring(step, encoder.table, extras, deferred)
            finally:
                if self._run.handle.last_ticket():
                    self._missed_steps.discard(step)

        return Ticket(self, self._run, self._run.fenced(lambda: gc_pause.without(work)), step)

    def capture(
        self,
        step: int,
        name: str | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        labels: str | Iterable[str] | None = None,
    ) -> contextlib.AbstractContextManager[str]:
        """Make one checkpoint of the files that the `with` block writes into its folder.

        This thread's `torch.save` and safetensors' `save_file` return there once the tensors are
        copied, and other files are written as usual. After the block, `last_capture` is the save's
        ticket. If the block raises or writes no file, nothing is saved. The rest is as in `save`.
        """
        return self._capture(step, metrics, labels, lambda: validation.naming(name))

    @contextlib.contextmanager
    def _capture(
        self,
        step: int,
        metrics: Mapping[str, Any] | None,
        labels: str | Iterable[str] | None,
        options: Callable[[], validation.Options],
    ) -> Iterator[str]:
        began_ns = time.monotonic_ns()
        step = self._checked_step(step)
        capture.watch_stock_calls()
        current = capture.Capture(self._run, step, self._timeout_s)
        try:
            extras = validation.Extras(
                validation.metrics(metrics),
                validation.labels(labels),
                (),
                options() | {"began_ns": began_ns},
            )
            current.options = extras.options
            yield current.folder
        except BaseException as error:
            current.abandon(error)
            raise
        save = current.end(extras, self._ranks.size == 1)
        self.last_capture = Ticket(self, self._run, save, step)

    def _checked_step(self, step: int) -> int:
        try:
            return validation.step(step)
        except Exception as error:
            with contextlib.suppress(Error):
                self._run.fenced(functools.partial(self._run.report_refusal, _NO_STEP, error))
            raise

    def remove(self, step_or_label: int | str, with_checkpoint: bool = False) -> Ticket:
        """Queue the removal of a step, a name or a label behind the saves so far, unless one fails.

        `with_checkpoint` also removes a label's checkpoint, unless another link keeps it. The last
        whole checkpoint is never removed, nor one that is no member of this job's lineage.
        """
        removal = validation.removal(step_or_label, with_checkpoint)
        step = None if isinstance(step_or_label, str) else validation.step(step_or_label)
        return Ticket(self, self._run, self._run.exclusive(lambda: self._run.remove(removal)), step)

    def restore(
        self, state: Any, step: int | None = None, strict: bool = True, *, healthy: bool = False
    ) -> int | None:
        """Restore `state` in place. Returns the step, or None if nothing was saved yet.

        The default step is the latest that is not damaged, and with `healthy` the latest that also
        holds no NaN. Keys, shapes and dtypes are checked before anything is changed, except where
        an object's own loading code judges them. With `strict=False`, what does not fit is warned
        about and left as it is. The checkpoint may have top-level keys that `state` lacks.
        """

        def request() -> tuple[validation.Options, Restore]:
            options = validation.reading(step, healthy)
            check_target(state, self._ranks)
            return options, Restore(state, strict, self._allow_pickle, self._ranks, self._timeout_s)

        return self._restore(request, step)

    def restore_path(self, step: int | None = None, *, healthy: bool = False) -> str | None:
        """As `restore`, for a checkpoint that other code is to load, such as a capture.

        It checks every byte, and returns the checkpoint's folder, or None if nothing was saved yet.
        """
        verification = Verification(self._ranks)
        found = self._restore(lambda: (validation.reading(step, healthy), verification), step)
        return None if found is None else verification.path

    def _restore(
        self, request: Callable[[], tuple[validation.Options, Restore]], step: int | None
    ) -> int | None:
        def work() -> int | None:
            fence_all()  # any run may be copying the tensors that this writes
            if self._ranks.size > 1:
                return collective.JointRestore(self._ranks, self._run.handle, request).run()
            options, restore = request()
            try:
                reader = self._run.handle.restore_begin(options)
            except EmptyError:
                if step is None:
                    return None
                raise
            with contextlib.closing(reader):
                restore.run(reader)
                self._run.handle.restore_end(reader)
                return reader.info()[1]

        return self._run.exclusive(lambda: gc_pause.without(work))

    def fence(self) -> None:
        """Return once no save reads the state's tensors any more. It does not wait for the disk.

        A save whose deferred tensors were changed fails here, and is reported like any failure.
        """
        self._run.fenced(self._run.handle.fence)

    def wait(self) -> None:
        """Return once every save is durable, except one that is to stay in memory.

        Raises a failure that was not reported before.
        """
        self._run.fenced(lambda: self._run.await_number(ALL_SAVES))

    def should_stop(self) -> bool:
        """Whether SIGTERM or SIGUSR1 has come. From the first call until `close`, neither kills.

        Handlers that the program has installed still run. Any thread may call it. With several
        ranks it waits for the same call on all of them, and is true on all if one was signalled.
        """
        signalled = self._run.should_stop()
        if self._ranks.size == 1:
            return signalled
        if self._run.is_open and not self._stopping:
            self._stopping = self._ranks.any("call should_stop", signalled)
        return self._stopping

    @property
    def stats(self) -> Stats:
        """The counters now, or as they were at `close`. It never blocks."""
        return self._run.stats()

    def close(self) -> None:
        """Write out a save that is in memory, `wait`, and let go of the run whatever the result.

        Closing twice is fine.
        """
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
            self._run.close_after(error)

    def __repr__(self) -> str:
        return f"<ckptd.Checkpointer of {self._run.directory!r}>"
