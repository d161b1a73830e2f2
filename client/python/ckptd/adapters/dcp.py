"""A storage writer and reader for torch.distributed.checkpoint. docs/dcp.md is the manual.

dcp.async_save(state, storage_writer=Writer(f"{root}/step-{step}", keep_last=3))
dcp.load(state, storage_reader=Reader(root))
"""

import concurrent.futures
import contextlib
import inspect
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from ckptd import _native, arguments, collective, collector, objects, ranks
from ckptd.adapters import dcp_calls, dcp_reading, dcp_runs, dcp_state, torch_cuda
from ckptd.checkpointer import Checkpointer, Ticket
from ckptd.errors import Error, InvalidError, NotFoundError, UnsavableError, UnsupportedError

__all__ = ["Reader", "Writer", "close", "latest", "wait"]

_T = TypeVar("_T")

_NO_PROCESS = (
    "a ckptd Writer cannot be sent to another process, and needs none, since the daemon does the "
    "writing; leave out async_checkpointer_type"
)
_NO_OVERLAP = "which waits for the disk and so passes the fence at once; use a plain dcp.save"
_HOLD_TIMEOUT_S = 60.0
# The newest async_save. DCP's collectives of two saves must not interleave.
_uploads: list["concurrent.futures.Future[Any]"] = []


def _done(value: _T) -> Future[_T]:
    future: Future[_T] = Future()
    future.set_result(value)
    return future


def _await_upload() -> None:
    concurrent.futures.wait(_uploads)


def _given(path: arguments.Path | None) -> arguments.Path:
    if path is None:
        raise InvalidError("no path was given, neither to the storage nor as checkpoint_id")
    return path


class _Storage:
    def __init__(self, path: arguments.Path | None, step: int | None) -> None:
        dcp_calls.check_torch()
        self.checkpoint_id = path
        self._step = None if step is None else arguments.step(step)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.checkpoint_id = checkpoint_id or self.checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)

    def _place(self) -> dcp_runs.Place:
        return dcp_runs.locate(_given(self.checkpoint_id), self._step)


class Writer(_Storage, StorageWriter, AsyncStager):
    """In the place of `FileSystemWriter`. `root/step-7` is step 7 of the run `root`.

    With `step`, or with no number in its name, the path is the run. `dcp.save` returns once the
    state is copied, or with `durable` once it is on disk. The future of `dcp.async_save` always
    means on disk. `metrics`, `labels`, `files` and `sources` are those of `Checkpointer.save`, and
    `options` those of the Checkpointer, which stays open for the writers to come.
    """

    def __init__(
        self,
        path: arguments.Path | None = None,
        *,
        step: int | None = None,
        durable: bool = False,
        metrics: Mapping[str, Any] | None = None,
        labels: str | Iterable[str] | None = None,
        files: Mapping[str, bytes | str] | None = None,
        sources: Sequence[Any] = (),
        **options: Any,
    ) -> None:
        super().__init__(path, step)
        known = set(inspect.signature(Checkpointer).parameters)
        known -= {"dir", "process_group", "distributed", "on_busy"}
        if unknown := sorted(options.keys() - known):
            raise InvalidError(
                f"a Writer has no option {unknown[0]}: the ranks are those of the DCP call, no "
                f"save is skipped, and the daemon lays out the files. It takes {sorted(known)}"
            )
        self.ticket: Ticket | None = None  # of the newest save
        self._durable = arguments.flag("durable", durable)
        self._metrics = metrics
        self._labels = [label.decode() for label in arguments.labels(labels)]
        self._files = dict(files or {})
        self._options = options
        objects.check_sources(sources)
        self._sources = sources
        self._overlaps = bool(sources or options.get("overlap"))
        if self._overlaps and durable:
            raise InvalidError(f"overlap cannot be used with durable=True, {_NO_OVERLAP}")
        self._only_prepares = False
        self._copied = threading.Event()
        self._caller_held: threading.Event | None = None  # from `stage` until the save starts
        self._streams: list[torch.cuda.Stream] = []  # of the caller of `async_save`

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(_NO_PROCESS)

    def prepare(self, state_dict: dict[str, Any], **given: Any) -> None:
        """Open the run and warm its slots, and save nothing. It is called as `dcp.save` is."""
        try:
            self._only_prepares = True
            save(state_dict, storage_writer=self, **given)
        finally:
            self._only_prepares = False

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Copies nothing: the caller is held in `synchronize_staging` while the save copies."""
        call = dcp_calls.require("async_save")
        if call["async_checkpointer_type"].name != "THREAD":
            raise UnsupportedError(_NO_PROCESS)
        if call["storage_writer"] is not self:
            raise InvalidError("a Writer stages only for itself; pass it as storage_writer")
        if self._overlaps:
            raise UnsupportedError(f"overlap cannot be used with async_save, {_NO_OVERLAP}")
        _await_upload()
        self._copied, self._caller_held = threading.Event(), threading.Event()
        self._streams = torch_cuda.current_streams()
        return state_dict

    @property
    def should_synchronize_after_execute(self) -> bool:
        return True

    def synchronize_staging(self) -> None:
        upload, copied = dcp_calls.require("async_save")["upload_future"], self._copied
        _uploads[:] = [upload]
        upload.add_done_callback(lambda _: copied.set())
        earlier = self.ticket
        try:
            if self._caller_held is not None:
                self._caller_held.set()
            copied.wait()
        finally:  # even after Ctrl-C, the caller must not change a state that is being copied
            copied.wait()
            self._caller_held = None
        if self.ticket is earlier and upload.done() and (cause := upload.exception()):
            self._note_early_failure(cause)

    def _note_early_failure(self, cause: BaseException) -> None:
        """A planner's failure, here or on another rank, reaches only the future."""
        run = self._place().run
        if not dcp_runs.has_failure(run):
            dcp_runs.note_failure(run, UnsavableError(f"async_save failed: {cause}"))

    def _await_caller(self) -> None:
        """The state is live, so copying it while the caller runs on would mix two steps."""
        held = self._caller_held
        if held is not None and not held.wait(_HOLD_TIMEOUT_S):
            self._caller_held = None
            raise dcp_calls.unsupported("its async_save did not call synchronize_staging")

    def close(self) -> None:
        """A stager's hook. The run outlives its writers; the module's `close` ends it."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._is_async = self._caller_held is not None or dcp_calls.find("save_wrapper") is not None
        if not self._is_async:
            _await_upload()
        self._target = self._place()
        self._planned_together = kwargs.get("use_collectives", True)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """A planner that caches its plans sends an empty one, and keeps the real one."""
        self._held = plan if plan.usable else dcp_calls.require("_save_state_dict")["planner"].plan
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        with self._noting_failure():
            self._await_caller()
            self._copy(plan, planner)
        self._copied.set()
        return _done([WriteResult(item.index, _size_bytes(item), None) for item in plan.items])

    def _copy(self, plan: SavePlan, planner: SavePlanner) -> None:
        call, place = dcp_calls.require("_save_state_dict"), self._target
        group, streams, self._streams = dcp_calls.group(call), self._streams, []
        run = dcp_runs.acquire(place, group, self._options)
        files = self._files | {dcp_runs.NAMING_FILE: place.naming}
        labels = [*self._labels, *run.labels_for(place)]
        with collector.paused(), torch_cuda.on_stream(*streams):
            shared, planned = dcp_runs.is_shared(group), self._planned_together
            state = dcp_state.nested_state(
                call["state_dict"], self._held, plan, planner, shared, planned
            )
            if self._only_prepares:
                run.checkpointer.prepare(state)
                return
            run.last_step = run.last_step + 1 if place.step is None else place.step
            self.ticket = run.checkpointer.save(
                run.last_step,
                state,
                self._metrics,
                labels=labels,
                files=files,
                sources=self._sources,
            )
        run.awaited = self.ticket if self._durable or self._is_async else None

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """DCP holds the other ranks until this returns, and passes its failure on to them."""
        if self.ticket is not None and (self._durable or self._is_async):
            with self._noting_failure():
                self.ticket.wait()

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        dcp_runs.note_failure(self._target.run, None)
        try:
            yield
        except Error as error:
            if self._is_async:  # nobody may ever ask the future
                dcp_runs.note_failure(self._target.run, error)
            raise


def _size_bytes(item: Any) -> int:
    data = item.tensor_data
    return 0 if data is None else int(data.chunk.sizes.numel() * data.properties.dtype.itemsize)


class Reader(_Storage, StorageReader):
    """In the place of `FileSystemReader`. It takes no lock, and needs no daemon.

    The path is one that a Writer was given, a checkpoint's folder, a label, or a run, which means
    its latest checkpoint that is not damaged. `step` is the one that was loaded.
    """

    def __init__(
        self,
        path: arguments.Path | None = None,
        *,
        step: int | None = None,
        healthy: bool = False,
        allow_pickle: bool = False,
        timeout: float = dcp_runs.TIMEOUT_S,
    ) -> None:
        super().__init__(path, step)
        self.step: int | None = None
        self._healthy = arguments.flag("healthy", healthy)
        self._allow_pickle = arguments.flag("allow_pickle", allow_pickle)
        self._timeout_s = arguments.timeout_ms(timeout) / 1000
        self._failure: Error | None = None
        self._live: dict[str, Any] = {}

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        """`dcp.load` would hide a failure behind an AssertionError, so it gets it a call later."""
        self._failure, call = None, dcp_calls.find("_load_state_dict")
        try:
            return self._describe(call)
        except Error as error:
            if call is None:
                raise
            self._failure = error
            return Metadata({}, planner_data={})

    def _describe(self, call: dict[str, Any] | None) -> Metadata:
        _await_upload()
        rank, wanted, place = 0, None, self._place()
        deep = call is None or getattr(call["planner"], "flatten_state_dict", True)
        if call is not None:
            rank = 0 if call["no_dist"] else dist.get_rank(call["process_group"])
            # Taken now, since the planner puts None in the place of values of the user's classes.
            self._live = flatten_state_dict(call["state_dict"])[0]
            wanted = (self._live if deep else call["state_dict"]) or None
        self._source = dcp_reading.Source(place, rank, deep)
        self._request = arguments.reading(place.step, self._healthy)
        with contextlib.ExitStack() as stack:
            try:
                leaves = self._source.first_whole(
                    self._request, lambda reader: self._source.leaves(reader, wanted, stack)
                )
            except (NotFoundError, UnsupportedError):
                dcp_runs.refuse_stock(_given(self.checkpoint_id))
                raise
        return Metadata(
            {fqn: dcp_reading.storage_metadata(leaf.node) for fqn, leaf in leaves.items()},
            planner_data={fqn: leaf.path for fqn, leaf in leaves.items()},
        )

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if self._failure is not None:
            raise self._failure
        self._metadata = metadata

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        call, source = dcp_calls.require("_load_state_dict"), self._source
        everyone = ranks.find(**dcp_calls.group(call), timeout_s=self._timeout_s)
        restore = dcp_reading.PlannedRestore(
            source, self._metadata, plan, planner, self._live, self._allow_pickle
        )
        self._live = {}
        with restore.readers, collector.paused():
            if everyone.size > 1:
                everyone.meet("call dcp.load")
                handle = cast(_native.Handle, source)
                collective.JointRestore(everyone, handle, lambda: (self._request, restore)).run()
            else:
                restore.run_alone(self._request)
        if source.step is None:
            raise InvalidError(f"{source.place.run} was emptied while it was being loaded")
        self.step = source.step
        return _done(None)


def latest(
    run: arguments.Path, *, process_group: Any = None, distributed: bool = True
) -> int | None:
    """The step of the newest durable checkpoint, or None. It is for the job that writes the run.

    It first lets this job's saves finish, and those that a killed job left with the daemon. Every
    rank calls it, and gets the same answer.
    """
    _await_upload()
    return dcp_runs.latest(os.fsdecode(arguments.path(run)), process_group, distributed)


def wait(run: arguments.Path | None = None) -> None:
    """Return once this process's saves at or below `run`, or all, are durable, or raise."""
    _await_upload()
    dcp_runs.finish(run, close=False)


def close(run: arguments.Path | None = None) -> None:
    """`wait`, and let go of the run and its slots. A later save opens it again."""
    _await_upload()
    dcp_runs.finish(run, close=True)
