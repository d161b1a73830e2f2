"""A storage writer and reader for torch.distributed.checkpoint. docs/how-to/dcp.md is the manual.

dcp.async_save(state, storage_writer=Writer(f"{root}/step-{step}", keep_last=3))
dcp.load(state, storage_reader=Reader(root))
"""

import contextlib
import inspect
import os
import queue
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from ckptd import _native, _versions
from ckptd._api.checkpointer import Checkpointer
from ckptd._api.ticket import Ticket
from ckptd._backends.torch.tensors import cuda
from ckptd._session import collective, validation
from ckptd._session.process_group import Ranks, find_ranks
from ckptd._state import gc_pause, handlers
from ckptd.adapters.dcp import _compat, load_plan, nesting, open_runs, save_plan, source, uploads
from ckptd.errors import Error, InvalidError, NotFoundError, UnsupportedError

__all__ = ["Reader", "Writer", "close", "latest", "wait"]

_T = TypeVar("_T")

_NO_PROCESS = (
    "a ckptd Writer cannot be sent to another process, and needs none, since the daemon does the "
    "writing; leave out async_checkpointer_type"
)
_NO_OVERLAP = "which waits for the disk and so passes the fence at once; use a plain dcp.save"
_HOLD_TIMEOUT_S = 60.0
# FileSystemWriter's options for how it stages and lays out files, which is the daemon's business.
_IGNORED_OPTIONS = frozenset(
    (
        "single_file_per_rank",
        "sync_files",
        "thread_count",
        "per_thread_copy_ahead",
        "cache_staged_state_dict",
        "serialization_format",
        "_extensions",
    )
)


def _done(value: _T) -> Future[_T]:
    future: Future[_T] = Future()
    future.set_result(value)
    return future


def _run_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of a Writer's options that are the Checkpointer's."""
    for extension in options.get("_extensions") or ():
        if type(extension).__name__ != "ZStandard":  # the daemon compresses anyway
            raise UnsupportedError(
                f"a Writer cannot pass its data through a {type(extension).__name__}, since the "
                "daemon does the writing; leave out _extensions"
            )
    known = set(inspect.signature(Checkpointer).parameters)
    known -= {"dir", "process_group", "distributed", "on_busy"}
    if unknown := sorted(options.keys() - known - _IGNORED_OPTIONS):
        raise InvalidError(
            f"a Writer has no option {unknown[0]}, and skips no save. "
            f"It takes FileSystemWriter's options, and {sorted(known)}"
        )
    return {name: value for name, value in options.items() if name in known}


def _given(path: validation.Path | None) -> validation.Path:
    if path is None:
        raise InvalidError("no path was given, neither to the storage nor as checkpoint_id")
    return path


class _Storage:
    def __init__(
        self, path: validation.Path | None, step: int | None, process_group: Any, distributed: bool
    ) -> None:
        self._given_group = None
        if process_group is not None or not validation.flag("distributed", distributed):
            find_ranks(process_group, distributed, 0)  # which checks them
            self._given_group = {"process_group": process_group, "distributed": distributed}
        self.checkpoint_id = path
        self._step = None if step is None else validation.step(step)
        self._id = str(uuid.uuid4())

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(validation.path(_given(self.checkpoint_id))))

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.checkpoint_id = checkpoint_id or self.checkpoint_id
        self._id = str(uuid.uuid4())

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)

    def _place(self) -> open_runs.Location:
        return open_runs.locate(_given(self.checkpoint_id), self._step)

    def _group(self, call: _compat.Call) -> dict[str, Any]:
        """The ranks of the DCP call, as a Checkpointer takes them. A wrong guess would hang."""
        kind, given = type(self).__name__, self._given_group
        if given and call.group and open_runs.members_of(given) != open_runs.members_of(call.group):
            raise InvalidError(
                f"the {kind} was given other ranks than the DCP call; give both the same "
                "process_group, or distributed=False where DCP has no_dist=True"
            )
        if group := given or call.group:
            return group
        if open_runs.members_of({"process_group": None, "distributed": True}):
            raise InvalidError(
                f"with torch {torch.__version__}, a {kind} cannot find the ranks of the DCP call "
                "by itself; give it process_group, such as torch.distributed.group.WORLD, or "
                "distributed=False"
            )
        return {"process_group": None, "distributed": False}


class Writer(_Storage, StorageWriter, AsyncStager):
    """In the place of `FileSystemWriter`. The folder `root/step-7` is step 7 of the run `root`.

    With `step`, or with no number in its name, the path is the run. `dcp.save` returns once the
    state is copied, or with `durable` once it is on disk. The future of `dcp.async_save` always
    means on disk. `metrics`, `labels`, `files` and `sources` are those of `Checkpointer.save`, and
    `options` those of the Checkpointer, which stays open for the writers to come. Of
    FileSystemWriter's options, `overwrite` is obeyed and the rest are accepted. `process_group`,
    or `distributed=False`, says which ranks the DCP call has; by default they are looked up.
    """

    def __init__(
        self,
        path: validation.Path | None = None,
        *,
        step: int | None = None,
        durable: bool = False,
        overwrite: bool = True,
        metrics: Mapping[str, Any] | None = None,
        labels: str | Iterable[str] | None = None,
        files: Mapping[str, bytes | str] | None = None,
        sources: Sequence[Any] = (),
        process_group: Any = None,
        distributed: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(path, step, process_group, distributed)
        self._options = _run_options(options)
        self.overwrite = validation.flag("overwrite", overwrite)
        self.ticket: Ticket | None = None  # of the newest save
        self._durable = validation.flag("durable", durable)
        self._metrics = metrics
        self._labels = [label.decode() for label in validation.labels(labels)]
        self._files = dict(files or {})
        handlers.check_sources(sources)
        self._sources = sources
        self._overlaps = bool(sources or options.get("overlap"))
        if self._overlaps and durable:
            raise InvalidError(f"overlap cannot be used with durable=True, {_NO_OVERLAP}")
        self._only_prepares = False
        self._copied = threading.Event()
        self._caller_held: threading.Event | None = None  # from `stage` until the save starts
        self._streams: list[torch.cuda.Stream] = []  # of the caller of `async_save`
        self._upload: uploads.Upload | None = None  # of the save that this Writer staged
        self._staged: dict[str, Any] | None = None  # its state, until that is copied
        self._workers: queue.SimpleQueue[threading.Thread] = queue.SimpleQueue()  # its thread
        self._creator = threading.get_ident()

    @property
    def save_id(self) -> str:
        return self._id

    def storage_meta(self) -> StorageMeta | None:
        """DCP's first call in a save, and so the place to note the save's thread."""
        if self._caller_held is not None:
            self._workers.put(threading.current_thread())
        return StorageMeta(checkpoint_id=self.path, save_id=self.save_id)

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
        call = _compat.async_save_arguments()
        if getattr(call.get("async_checkpointer_type"), "name", "THREAD") != "THREAD":
            raise UnsupportedError(_NO_PROCESS)
        if call.get("storage_writer", self) is not self:
            raise InvalidError("a Writer stages only for itself; pass it as storage_writer")
        if self._overlaps:
            raise UnsupportedError(f"overlap cannot be used with async_save, {_NO_OVERLAP}")
        uploads.await_newest()
        self._copied, self._caller_held = threading.Event(), threading.Event()
        self._streams = cuda.current_streams()
        self._upload, self._staged, self._workers = (
            uploads.Upload(),
            state_dict,
            queue.SimpleQueue(),
        )
        with contextlib.suppress(InvalidError):  # the save reports it
            path = _given(call.get("checkpoint_id") or self.checkpoint_id)
            self._upload.run = open_runs.locate(path, self._step).run
        return state_dict

    @property
    def should_synchronize_after_execute(self) -> bool:
        return True

    def synchronize_staging(self) -> None:
        copied = self._copied
        future = _compat.async_save_future() or uploads.stand_in(self._worker(), copied)
        assert self._upload is not None
        self._upload.follow(future)
        future.add_done_callback(lambda _: copied.set())
        try:
            if self._caller_held is not None:
                self._caller_held.set()
            copied.wait()
        finally:  # even after Ctrl-C, the caller must not change a state that is being copied
            copied.wait()
            self._caller_held = self._staged = None
        if future.done():
            uploads.await_newest()  # logs a failure now

    def _worker(self) -> threading.Thread:
        try:
            return self._workers.get(timeout=_HOLD_TIMEOUT_S)
        except queue.Empty:
            raise UnsupportedError(
                f"async_save did not start its save in this process; {_NO_PROCESS}"
            ) from None

    def _await_caller(self) -> None:
        """The state is live, so copying it while the caller runs on would mix two steps."""
        held = self._caller_held
        if held is not None and not held.wait(_HOLD_TIMEOUT_S):
            self._caller_held = None
            raise _versions.changed("torch", "its async_save did not call synchronize_staging")

    def close(self) -> None:
        """A stager's hook. The run outlives its writers; the module's `close` ends it."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        is_async = self._caller_held is not None or _compat.is_in_async_save()
        # Where it is not known, a save on another thread may be one whose future must mean durable.
        self._is_async = threading.get_ident() != self._creator if is_async is None else is_async
        if self._caller_held is None:
            self._upload = None
        if not self._is_async:
            uploads.await_newest()
        self._target = self._place()
        self._planned_together = kwargs.get("use_collectives", True)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """A planner that caches its plans sends an empty one, and keeps the real one."""
        self._held = plan
        if not getattr(plan, "usable", True):
            if (planner := _compat.save_call().planner) is None:
                raise UnsupportedError(
                    f"with torch {torch.__version__}, a Writer cannot find a plan that was cached; "
                    "leave out enable_plan_caching"
                )
            self._held = planner.plan
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        uploads.note_new_save(self._target.run)
        with self._noting_failure():
            self._await_caller()
            self._copy(plan, planner)
        if self._upload is not None:
            self._upload.was_copied = True
        self._copied.set()
        return _done([WriteResult(item.index, _size_bytes(item), None) for item in plan.items])

    def _copy(self, plan: SavePlan, planner: SavePlanner) -> None:
        call, place = _compat.save_call(), self._target
        group, streams, self._streams = self._group(call), self._streams, []
        run = open_runs.acquire(place, group, self._options)
        ranks = run.checkpointer.ranks
        leaves = save_plan.Leaves(planner, self._held, plan, ranks, self._planned_together)

        def resolve() -> None:
            self._check_overwrite(run)
            leaves.resolve(run.checkpointer.timeout_s)

        with gc_pause.paused(), cuda.on_stream(*streams):
            ranks.run_on_all("take their state from the planner", resolve)
            leaves.compare()
            paths = self._held.planner_data
            state = nesting.nested_state(call.state or self._staged, leaves.by_key(), paths)
            files = self._files | {open_runs.NAMING_FILE: place.naming}
            files |= source.details_file(self.storage_meta(), leaves.unequal)
            if self._only_prepares:
                run.checkpointer.prepare(state)
                return
            run.last_step = run.last_step + 1 if place.step is None else place.step
            name = None if place.name is None or place.name.startswith(".") else place.name
            self.ticket = run.checkpointer.save_named(
                run.last_step,
                state,
                name,
                joins_folder=True,
                metrics=self._metrics,
                labels=[label for label in self._labels if label != name],
                files=files,
                sources=self._sources,
            )
        run.note_save(self.ticket, name)
        run.awaited = self.ticket if self._durable or self._is_async else None

    def _check_overwrite(self, run: open_runs.OpenRun) -> None:
        if self.overwrite or self._only_prepares:
            return
        if run.has_checkpoint(self._target) or (self.path / ".metadata").exists():
            step = "" if self._step is None else f" for step {self._step}"
            raise InvalidError(
                f"Checkpoint already exists at {self.path}{step}, and overwrite=False; save to "
                "another path"
            )

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """DCP holds the other ranks until this returns, and passes its failure on to them."""
        _compat.with_fields(
            metadata, storage_meta=self.storage_meta(), version=_compat.FORMAT_VERSION
        )
        if self.ticket is not None and (self._durable or self._is_async):
            with self._noting_failure():
                self.ticket.wait()

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if self._is_async:  # nobody may ever ask the future
                uploads.note_failure(self._target.run, error, self._upload)
            raise


def _size_bytes(item: Any) -> int:
    data = item.tensor_data
    return 0 if data is None else int(data.chunk.sizes.numel() * data.properties.dtype.itemsize)


class Reader(_Storage, StorageReader):
    """In the place of `FileSystemReader`. It takes no lock, and needs no daemon.

    The path is one that a Writer was given, a checkpoint's folder, a label, or a run, which means
    its latest checkpoint that is not damaged. `step` is the one that was loaded. `process_group`
    and `distributed` are as for a Writer.
    """

    def __init__(
        self,
        path: validation.Path | None = None,
        *,
        step: int | None = None,
        healthy: bool = False,
        allow_pickle: bool = False,
        timeout: float = open_runs.TIMEOUT_S,
        process_group: Any = None,
        distributed: bool = True,
        _extension_registry: Any = None,  # FileSystemReader's; no checkpoint needs an extension
    ) -> None:
        super().__init__(path, step, process_group, distributed)
        self.step: int | None = None
        self._healthy = validation.flag("healthy", healthy)
        self._allow_pickle = validation.flag("allow_pickle", allow_pickle)
        self._timeout_ms = validation.timeout_ms(timeout)
        self._timeout_s = self._timeout_ms / 1000
        self._failure: Error | None = None
        self._live: load_plan.LiveState | None = None

    @property
    def load_id(self) -> str:
        return self._id

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        """`dcp.load` would hide a failure behind an AssertionError, so it gets it a call later."""
        self._failure, call = None, _compat.load_call()
        try:
            return self._describe(call)
        except Error as error:
            if call.state is None:
                raise
            self._failure = error
            return Metadata({}, planner_data={})

    def _describe(self, call: _compat.Call) -> Metadata:
        """It is also called by itself, outside any load, and then needs no ranks."""
        ranks, deep, live = Ranks(), getattr(call.planner, "flatten_state_dict", True), None
        if call.state is not None:
            given = _compat.state_given_to_load() or call.state
            live = load_plan.LiveState(call.state, given, deep)
        self._live = live
        if call.group or self._given_group:
            ranks = find_ranks(**self._group(call), timeout_s=self._timeout_s)
        uploads.await_newest()
        place, objects = self._place(), live.objects if live else ()
        self._source = source.Source(place, ranks, deep, objects, self._timeout_ms)
        self._request = validation.reading(place.step, self._healthy)

        def describe(reader: _native.Reader) -> Metadata:
            with contextlib.ExitStack() as stack:
                contents = source.Contents(self._source, reader, stack)
                leaves = contents.leaves(live.by_key if live and live.by_key else None)
            metadata = Metadata(
                {fqn: load_plan.storage_metadata(fqn, leaves[fqn].node, live) for fqn in leaves},
                planner_data={fqn: leaf.path for fqn, leaf in leaves.items()},
                storage_data={},
                storage_meta=contents.storage_meta(self.load_id),
            )
            return _compat.with_fields(metadata, version=_compat.FORMAT_VERSION)

        try:
            return self._source.first_whole(self._request, describe)
        except (NotFoundError, UnsupportedError):
            open_runs.refuse_stock(_given(self.checkpoint_id))
            raise

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if self._live is not None:
            self._live.put_back()
        if self._failure is not None:
            raise self._failure
        self._metadata = metadata

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        self._group(_compat.load_call())  # refuses ranks that are not known
        source, ranks = self._source, self._source.ranks
        live, self._live = self._live or load_plan.LiveState.of_planner(planner), None
        restore = load_plan.PlannedRestore(
            source,
            self._metadata,
            plan,
            planner,
            live,
            self._allow_pickle,
            ranks,
            self._timeout_s,
        )
        with restore.readers, gc_pause.paused():
            if ranks.size > 1:
                ranks.rendezvous("call dcp.load")
                collective.JointRestore(ranks, source, lambda: (self._request, restore)).run()
            else:
                restore.run_alone(self._request)
        if source.step is None:
            raise InvalidError(f"{source.place.run} was emptied while it was being loaded")
        self.step = source.step
        return _done(None)


def latest(
    run: validation.Path, *, process_group: Any = None, distributed: bool = True
) -> int | None:
    """The step of the newest durable checkpoint, or None. It is for the job that writes the run.

    It first lets this job's saves finish, and those that a killed job left with the daemon. Every
    rank calls it, and gets the same answer.
    """
    uploads.await_newest()
    return open_runs.latest(os.fsdecode(validation.path(run)), process_group, distributed)


def wait(run: validation.Path | None = None) -> None:
    """Return once this process's saves at or below `run`, or all, are durable, or raise."""
    uploads.await_newest()
    open_runs.finish(run, close=False)


def close(run: validation.Path | None = None) -> None:
    """`wait`, and let go of the run and its slots. A later save opens it again."""
    uploads.await_newest()
    open_runs.finish(run, close=True)
